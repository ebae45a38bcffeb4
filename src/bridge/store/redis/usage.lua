-- The contract is in store/usage.py. KEYS: a hash from bucket to the time when its debt is paid.
-- ARGV: age in seconds, then each bucket and its cost.
local key, age = KEYS[1], tonumber(ARGV[1])
local clock = redis.call('TIME')
local now = clock[1] + clock[2] / 1e6

for i = 2, #ARGV, 2 do
  local paid_at = tonumber(redis.call('HGET', key, ARGV[i]) or 0)
  redis.call('HSET', key, ARGV[i], math.max(paid_at, now - age) + ARGV[i + 1])
end

local debts, longest = {}, 0
local fields = redis.call('HGETALL', key)
for i = 1, #fields, 2 do
  local debt = fields[i + 1] - now
  if debt > 0 then
    debts[fields[i]], longest = debt, math.max(longest, debt)
  elseif debt < -1 then
    redis.call('HDEL', key, fields[i])
  end
end
redis.call('EXPIRE', key, math.ceil(longest) + 1)
return cjson.encode(debts)
