"""`bridge serve --workers`: a parent process, and the workers that share its main port."""
