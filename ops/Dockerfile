# From the checkout's root: docker build -f ops/Dockerfile -t monkeycode-bridge .
FROM python:3.11-slim AS build
WORKDIR /checkout
COPY pyproject.toml README.md ./
COPY db db
COPY src src
RUN python -m venv /opt/bridge && /opt/bridge/bin/pip install --no-cache-dir .

FROM python:3.11-slim
COPY --from=build /opt/bridge /opt/bridge
# The operations port has no login, so it stays on loopback until BRIDGE_OPS_HOST opens it.
ENV PATH=/opt/bridge/bin:$PATH BRIDGE_HOST=0.0.0.0
USER 10001:10001
EXPOSE 8080
ENTRYPOINT ["bridge"]
CMD ["serve"]
