-- Every change to one user's leases. The contract is in leases.py.
-- KEYS: the user's document. ARGV: channel prefix, TTL and fence in ms, user, operation, arguments.
local key, channels, user = KEYS[1], ARGV[1], ARGV[4]
local ttl, fence = tonumber(ARGV[2]), tonumber(ARGV[3])

local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local stored = redis.call('GET', key)
local state = stored and cjson.decode(stored) or {revision = 0, leases = {}, ousted = {}}
local leases = state.leases
local audience, is_news, is_renewed = {}, false, false

local function put(machine, generation, instance, seen_at, revoked)
  leases[machine] = {
    generation = generation, instance = instance, seen_at = seen_at, revoked = revoked,
    expires_at = now + ttl,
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

local function take_over(machine, generation, instance)
  announce(generation)
  generation = tonumber(generation)
  local old, replaced = leases[machine], 0
  if not old or old.generation < generation then
    local seen_at = old and old.seen_at or 0
    if old and old.instance ~= '' then
      state.ousted[old.instance], replaced = now + fence, 1
    end
    if replaced == 1 or instance ~= '' then seen_at = now end
    put(machine, generation, instance, seen_at, instance == '')
  end
  local reply = {replaced}
  for ousted in pairs(state.ousted) do table.insert(reply, ousted) end
  return reply
end

local operations = {announce = announce}

function operations.claim(machine, generation, instance)
  audience[instance] = true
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
  local is_early = not is_live and (not lease or lease.generation < generation)
  if is_early or (is_live and lease.generation == generation) then
    put(machine, generation, '', now, false)
  end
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
  if next(missing) then audience[instance], is_news = true, true end
  return first_expiry(instance)
end

for machine, lease in pairs(leases) do
  if lease.instance ~= '' then
    audience[lease.instance] = true
    if lease.expires_at <= now then put(machine, lease.generation, '', lease.seen_at, false) end
  elseif lease.expires_at <= now then
    leases[machine] = nil
  end
end
for instance, until_ms in pairs(state.ousted) do
  if until_ms <= now then state.ousted[instance] = nil end
end

local reply = operations[ARGV[5]](unpack(ARGV, 6))

if is_news or is_renewed then redis.call('SET', key, cjson.encode(state), 'PX', ttl) end
if is_news and next(audience) then
  local notice = cjson.encode({
    user = user, revision = state.revision, leases = leases, expires_in_ms = first_expiry(),
  })
  for instance in pairs(audience) do redis.call('PUBLISH', channels .. instance, notice) end
end
return reply
