-- A hash whose fields expire. Each value begins with its expiry time and a space.
-- With ARGV (field, value, life in ms) it stores one. Without, it returns the live fields and values.
local key, clock = KEYS[1], redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

if #ARGV > 0 then
  redis.call('HSET', key, ARGV[1], string.format('%d %s', now + ARGV[3], ARGV[2]))
  redis.call('EXPIRE', key, math.ceil(ARGV[3] / 1000))
  return {}
end

local live, fields = {}, redis.call('HGETALL', key)
for i = 1, #fields, 2 do
  local expires_at, value = string.match(fields[i + 1], '^(%d+) (.*)')
  if tonumber(expires_at) > now then
    table.insert(live, {fields[i], value})
  else
    redis.call('HDEL', key, fields[i])
  end
end
return live
