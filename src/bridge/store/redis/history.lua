-- Append lines to a key, and keep the last few. ARGV: how many; the key's life in seconds; the lines.
local lines = {}
for line in string.gmatch((redis.call('GET', KEYS[1]) or '') .. ARGV[3], '[^\n]+\n') do
  table.insert(lines, line)
end
redis.call('SET', KEYS[1], table.concat(lines, '', math.max(1, #lines - ARGV[1] + 1)), 'EX', ARGV[2])
return 0
