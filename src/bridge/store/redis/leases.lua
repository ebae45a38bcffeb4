-- Every change to one user's leases. The contract is in store/leases.py.
-- KEYS: the user's document. ARGV: the command that publishes; the prefixes of channels and of
-- canaries; the TTL, the fence and a canary's life, in ms; the user; the operation; its arguments.
local key, publish, channels, canaries, user = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[7]
local ttl, fence, canary_life = tonumber(ARGV[4]), tonumber(ARGV[5]), tonumber(ARGV[6])

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local stored = redis.call('GET', key)
local state = stored and cjson.decode(stored) or {revision = 0, leases = {}}
local leases = state.leases
-- Instances that lost a lease, each with the time by which it has found out or stopped routing.
state.fences = state.fences or {}
local audience, caller, is_news, is_renewed = {}, nil, false, false

local function put(machine, generation, instance, seen_at, revoked)
  leases[machine] = {
    generation = generation, instance = instance, seen_at = seen_at, revoked = revoked,
    since = now, expires_at = now + ttl,
  }
  is_news = true
end

local function first_expiry(except_instance)
  local first = 0
  for _, lease in pairs(leases) do
    if lease.instance ~= '' and lease.instance ~= except_instance then
      local left = lease.expires_at - now
      if first == 0 or left < first then first = left end
    end
  end
  return first
end

local function announce(revision)
  state.revision = math.max(state.revision, tonumber(revision))
  is_news = true
end

-- An instance trusts a probe only for so long, and writes its canary before each probe.
local function fence_end(instance)
  local left = redis.call('PTTL', canaries .. instance)
  return now + fence - (left > 0 and math.max(0, canary_life - left) or 0)
end

local function take_over(machine, generation, instance)
  announce(generation)
  generation = tonumber(generation)
  local old, replaced = leases[machine], 0
  if not old or old.generation < generation then
    local seen_at = old and old.seen_at or 0
    if old and old.instance ~= '' then
      state.fences[old.instance], replaced = fence_end(old.instance), 1
    elseif old and old.expired then
      state.fences[old.holder] = fence_end(old.holder)
    end
    if replaced == 1 or instance ~= '' then seen_at = now end
    put(machine, generation, instance, seen_at, instance == '')
  end
  local reply = {replaced, old and old.generation or 0, 0}
  for fenced, ends_at in pairs(state.fences) do
    if ends_at > now then
      reply[3] = math.max(reply[3], ends_at - now)
      table.insert(reply, fenced)
    end
  end
  return reply
end

local operations = {announce = announce}

function operations.claim(machine, generation, instance)
  caller = instance
  return take_over(machine, generation, instance)
end

function operations.revoke(machine, generation)
  return take_over(machine, generation, '')
end

function operations.release(machine, generation)
  generation = tonumber(generation)
  local lease = leases[machine]
  local is_live = lease and lease.instance ~= ''
  -- If a release arrives before its own claim, record it, so that the claim is then refused.
  local is_before_claim = not is_live and (not lease or lease.generation < generation)
  if is_before_claim or (lease.generation == generation and (is_live or lease.expired)) then
    put(machine, generation, '', now, false)
    leases[machine].unclaimed = is_before_claim
  end
end

function operations.reclaim(instance, is_verified, ...)
  local connections = {...}
  caller = instance
  -- Older data may hold leases that were released since. Tell their instances, which release them.
  is_news = is_news or is_verified == '1'
  for i = 1, #connections, 2 do
    local machine, generation = connections[i], tonumber(connections[i + 1])
    local lease = leases[machine]
    if not lease or lease.generation < generation then
      if is_verified == '1' then take_over(machine, generation, instance) end
    elseif lease.generation == generation and lease.instance == instance then
      lease.seen_at, lease.expires_at, is_renewed = now, now + ttl, true
    elseif lease.generation == generation and lease.expired then
      put(machine, generation, instance, now, false)
    end
  end
  return 0
end

function operations.renew(instance, ...)
  local missing = {}
  for _, generation in ipairs({...}) do missing[tonumber(generation)] = true end
  for _, lease in pairs(leases) do
    if lease.instance == instance and missing[lease.generation] then
      missing[lease.generation] = nil
      lease.seen_at, lease.expires_at, is_renewed = now, now + ttl, true
    end
  end
  if next(missing) then caller = instance end
  return first_expiry(instance)
end

for machine, lease in pairs(leases) do
  if lease.instance ~= '' then
    audience[lease.instance] = true
    if lease.expires_at <= now then
      put(machine, lease.generation, '', lease.seen_at, false)
      leases[machine].expired, leases[machine].holder = true, lease.instance
    end
  elseif lease.expires_at <= now then
    leases[machine] = nil
  elseif lease.expired then
    audience[lease.holder] = true
  end
end
for instance, ends_at in pairs(state.fences) do
  if ends_at <= now then state.fences[instance] = nil end
end

local reply = operations[ARGV[8]](unpack(ARGV, 9))

if is_news or is_renewed then redis.call('SET', key, cjson.encode(state), 'PX', ttl) end
if not is_news then audience = {} end
if caller then audience[caller] = true end
if next(audience) then
  local notice = cjson.encode({
    user = user, revision = state.revision, leases = leases, expires_in_ms = first_expiry(),
  })
  for instance in pairs(audience) do redis.call(publish, channels .. instance, notice) end
end
return reply
