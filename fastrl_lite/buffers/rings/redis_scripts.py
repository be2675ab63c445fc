"""The Lua scripts that change a ring on a Redis server. Each change is one script, which declares its keys."""

# What a script returns.
DONE, WAIT, GONE, OTHER_SCHEMA, EVICTED = range(5)

# The first key is the meta hash, and the arguments are its fields and values.
CREATE = """
if redis.call('EXISTS', unpack(KEYS)) == 0 then redis.call('HSET', KEYS[1], unpack(ARGV)) end
"""

# Every other script runs after this. The keys are a `RingKeys`, and a script's own arguments start at 3.
GUARD = f"""
local meta_key, rows_key, writers_key, sampler_key, lease_key, staged_key = unpack(KEYS)
local id, writer = ARGV[1], ARGV[2]
local meta = redis.call('HMGET', meta_key, 'id', 'capacity', 'first', 'end', 'schema')
if meta[1] ~= id then return {GONE} end
local capacity, first, next_key, stored_schema = tonumber(meta[2]), tonumber(meta[3]), tonumber(meta[4]), meta[5]
local lease_holder = redis.call('GET', lease_key)
local must_wait = lease_holder and lease_holder ~= writer
local function integer(number) return string.format('%d', number) end
"""

# A full server refuses only a script's first write, so a script is never left half done.
APPEND = f"""
local serial, schema, last_piece = ARGV[3], ARGV[4], ARGV[8]
local row_bytes, skipped_rows, staged_pieces = tonumber(ARGV[5]), tonumber(ARGV[6]), tonumber(ARGV[7])
if redis.call('HGET', writers_key, writer) == serial then return {DONE} end
if must_wait then return {WAIT} end
if stored_schema and stored_schema ~= schema then return {OTHER_SCHEMA} end
if redis.call('HLEN', staged_key) < staged_pieces then
  return redis.error_reply('a large append expired before it was whole')
end
redis.call('HSET', writers_key, writer, serial)
local key = next_key + skipped_rows
local block_bytes = 512 * row_bytes  -- unpack takes only so many values
for piece = 0, staged_pieces do
  local data = piece < staged_pieces and redis.call('HGET', staged_key, piece) or last_piece
  for block = 1, #data, block_bytes do
    local fields = {{}}
    for at = block, math.min(#data, block + block_bytes - 1), row_bytes do
      fields[#fields + 1] = integer(key % capacity)
      fields[#fields + 1] = string.sub(data, at, at + row_bytes - 1)
      key = key + 1
    end
    redis.call('HSET', rows_key, unpack(fields))
  end
end
redis.call('DEL', staged_key)
first = math.max(first, key - capacity)
redis.call('HSET', meta_key, 'schema', schema, 'first', integer(first), 'end', integer(key))
return {DONE}
"""

# After the lowest key come pairs of slot and record.
ASSIGN = f"""
local lowest_key = tonumber(ARGV[3])
if must_wait then return {WAIT} end
if lowest_key < first then return {EVICTED} end
for at = 4, #ARGV, 2 do redis.call('HSET', rows_key, ARGV[at], ARGV[at + 1]) end
redis.call('HINCRBY', meta_key, 'edits', 1)
return {DONE}
"""

# A lease of 0 milliseconds gives it back.
LEASE = f"""
local milliseconds = ARGV[3]
if must_wait then return {WAIT} end
if milliseconds == '0' then
  redis.call('DEL', lease_key)
else
  redis.call('SET', lease_key, writer, 'PX', milliseconds)
end
return {DONE}
"""

SET_NOTES = f"""
redis.call('HSET', meta_key, 'notes', ARGV[3])
return {DONE}
"""

# The new pieces go in before the old ones go, so that a full server keeps the old.
SET_SAMPLER = f"""
local pieces = #ARGV - 2
redis.call('RPUSH', sampler_key, unpack(ARGV, 3))
redis.call('LTRIM', sampler_key, -pieces, -1)
return {DONE}
"""

DELETE = f"""
redis.call('UNLINK', unpack(KEYS))
return {DONE}
"""
