"""The Lua scripts that change a ring on a Redis server. Each declares its keys.

A script can be cut short at any write: Dragonfly checks its memory at each, and an ACL may forbid one. So exactly one
command of a script makes its change count, and whatever comes before or after that one can be left out or repeated.

For rows, that command is the commit. Before it, the records go into the journal, which readers ignore so far. The
commit names the journal in the meta hash, and from then on readers prefer it to the slots. After it, the records move
to their slots: in the same script if they are few, and otherwise one batch per run of `FINISH`, by any writer.

The journal is a hash of blocks. The block named `n` holds the records of successive keys, from `base + n` on.
"""

from typing import NamedTuple

# What a script returns, unless it says otherwise.
DONE, WAIT, GONE, OTHER_SCHEMA, OUTDATED, UNFINISHED, RUN_BROKEN, OTHER_GAMMA = range(-1, -9, -1)

SEAL = "seal"  # a field that stays in the journal until it is closed, to tell a drained journal from an evicted one
REMEMBERED_FIELDS = 4096  # how many receipts and runs the meta hash keeps; past this, the older half is deleted


class RingKeys(NamedTuple):
    meta: str  # a hash with the manifest, the span and the history
    rows: str  # a hash from slot to sealed record
    sampler: str  # the sampler's saved state, as a list of chunks
    sampler_draft: str  # the same, while it is being written
    lease: str  # the name of the writer that holds the write lock; expires
    journal: str
    staged: str  # the journal of one large change, while it is being sent; expires

    @staticmethod
    def of(name: str, change: str = "") -> "RingKeys":
        endings = ("meta", "rows", "sampler", "sampler-draft", "lease", "journal", f"staged-{change}")
        return RingKeys(*(f"{name}:{ending}" for ending in endings))


# The first key is the meta hash, and the arguments are its fields and values.
CREATE = """
if redis.call('EXISTS', unpack(KEYS)) == 0 then redis.call('HSET', KEYS[1], unpack(ARGV)) end
"""

# Every other script starts with this. The keys are a `RingKeys`, and a script's own arguments start at 3.
# `next_key` is the ring's end, and `integer` keeps Lua from writing a large number with an exponent.
_GUARD = f"""
local meta_key, rows_key, sampler_key, draft_key, lease_key, journal_key, staged_key = unpack(KEYS)
local id, writer = ARGV[1], ARGV[2]
local meta = redis.call('HMGET', meta_key, 'id', 'capacity', 'first', 'end', 'edits', 'schema', 'run', 'journal')
if meta[1] ~= id then return {GONE} end
local capacity, first, next_key, edits = tonumber(meta[2]), tonumber(meta[3]), tonumber(meta[4]), tonumber(meta[5])
local stored_schema, current_run, journal = meta[6], meta[7] or '', meta[8] ~= '' and meta[8]
local base, block_rows, row_bytes
if journal then
  local numbers = {{}}
  for number in string.gmatch(journal, '%d+') do numbers[#numbers + 1] = tonumber(number) end
  next_key, edits, base, block_rows, row_bytes = unpack(numbers)
end
local function integer(number) return string.format('%d', number) end
"""

# Whether the ring still has a change, which a restart from a dump may have lost. `history` explains runs and positions.
_HISTORY = """
local function has_happened(run, position)
  local reached = run == current_run and next_key + edits or redis.call('HGET', meta_key, 'run:' .. run)
  return tonumber(reached or 0) >= tonumber(position)
end
"""

_LEASE = """
local lease_holder = redis.call('GET', lease_key)
local must_wait = lease_holder and lease_holder ~= writer
"""

_JOURNAL = """
local function call_with_all(command, key, values, from)
  for at = from, #values, 1024 do  -- unpack takes only so many
    redis.call(command, key, unpack(values, at, math.min(#values, at + 1023)))
  end
end

local function write_slots(blocks, from)
  local slots_and_records, count = {}, 0
  for block = from, #blocks, 2 do
    local key, records = base + tonumber(blocks[block]), blocks[block + 1]
    for at = 1, #records, row_bytes do
      slots_and_records[count + 1] = integer(key % capacity)
      slots_and_records[count + 2] = #records == row_bytes and records or string.sub(records, at, at + row_bytes - 1)
      key, count = key + 1, count + 2
    end
  end
  call_with_all('HSET', rows_key, slots_and_records, 1)
end

local function close_journal(...)
  redis.call('HSET', meta_key, 'end', integer(next_key), 'edits', integer(edits), 'journal', '', ...)
  redis.call('DEL', journal_key)
end
"""

# Receipts and runs are the fields with a colon in their name, and their values end with a position.
_FORGET = f"""
local function forget_older_half()
  local fields = redis.call('HGETALL', meta_key)
  local positions, sorted, names = {{}}, {{}}, {{}}
  for at = 1, #fields, 2 do
    if string.find(fields[at], ':') then
      positions[fields[at]] = tonumber(string.match(fields[at + 1], '%d+$'))
      sorted[#sorted + 1] = positions[fields[at]]
    end
  end
  table.sort(sorted)
  local forgotten = sorted[#sorted - {REMEMBERED_FIELDS // 2}]
  for name, position in pairs(positions) do
    if position <= forgotten then names[#names + 1] = name end
  end
  redis.call('HSET', meta_key, 'forgotten', integer(forgotten))
  call_with_all('HDEL', meta_key, names, 1)
end
"""

# The checks that appends and assignments share. A receipt is the field with the serial number of the writer's last
# change, so that a change which is sent again is not stored twice.
_BEFORE_COMMIT = f"""
local receipt, serial, run, run_position = ARGV[3], ARGV[4], ARGV[5], ARGV[6]
local stored_serial = string.match(redis.call('HGET', meta_key, receipt) or '0', '%d+')
if tonumber(stored_serial) >= tonumber(serial) then return {DONE} end
if journal then return {UNFINISHED} end
if must_wait then return {WAIT} end
if not has_happened(run, run_position) then return {RUN_BROKEN} end
local staged_blocks, schema, gamma, position_before = tonumber(ARGV[7]), ARGV[10], ARGV[11], next_key + edits
block_rows, row_bytes = tonumber(ARGV[8]), tonumber(ARGV[9])
if stored_schema and stored_schema ~= schema then return {OTHER_SCHEMA} end
local stored_gamma = first < next_key and redis.call('HGET', meta_key, 'gamma') or ''
if gamma == '' then gamma = stored_gamma end  -- single steps go with any
if stored_gamma ~= '' and stored_gamma ~= gamma then return {OTHER_GAMMA} end
"""

# The end of an append or an assignment. From `first_block` on, the arguments are the names and records of the blocks
# that were not staged. It returns the position that the ring has reached.
_COMMIT = f"""
if staged_blocks > 0 and redis.call('HLEN', staged_key) ~= staged_blocks then
  return redis.error_reply('a large write was lost before it was whole, so send it again')
end
local position = integer(next_key + edits)
redis.call('HSET', meta_key, 'journal', '')  -- changes nothing, but a full Redis refuses only a script's first write
local is_committed, failure = pcall(function()
  if redis.call('HLEN', meta_key) > {REMEMBERED_FIELDS + 32} then forget_older_half() end
  if staged_blocks > 0 then
    redis.call('RENAME', staged_key, journal_key)
    redis.call('PERSIST', journal_key)
  elseif redis.call('EXISTS', journal_key) == 1 then
    redis.call('UNLINK', journal_key)
  end
  call_with_all('HSET', journal_key, ARGV, first_block)
  redis.call('HSET', journal_key, '{SEAL}', '')
  redis.call(
    'HSET', meta_key, 'schema', schema, 'gamma', gamma, 'first', integer(first), 'end', integer(next_key),
    'journal', string.format('%d %d %d %d %d', next_key, edits, base, block_rows, row_bytes),
    receipt, serial .. ' ' .. position, 'run:' .. current_run, integer(position_before), 'run', run
  )
end)
if not is_committed then
  redis.pcall('UNLINK', journal_key)
  error(failure, 0)
end
if staged_blocks == 0 then
  pcall(function()  -- the change counts already, and the next writer tries again
    write_slots(ARGV, first_block)
    close_journal()
  end)
end
return next_key + edits
"""

_START_OF_CHANGE = _GUARD + _HISTORY + _LEASE + _JOURNAL + _FORGET + _BEFORE_COMMIT

# An append of more rows than the capacity sends only the newest, and skips the keys of the others.
_APPEND = """
local skipped_rows, sent_rows, first_block = tonumber(ARGV[12]), tonumber(ARGV[13]), 14
base = next_key + skipped_rows
next_key = base + sent_rows
first = math.max(first, next_key - capacity)
"""
APPEND = _START_OF_CHANGE + _APPEND + _COMMIT

# The lease may have run out since the writer read the ring, so what it relied on is checked.
_ASSIGN = f"""
local lowest_key, seen_edits, first_block = tonumber(ARGV[12]), tonumber(ARGV[13]), 17
if lowest_key < first or seen_edits ~= edits or not has_happened(ARGV[14], ARGV[15]) then return {OUTDATED} end
base, edits = 0, edits + tonumber(ARGV[16])
"""
ASSIGN = _START_OF_CHANGE + _ASSIGN + _COMMIT

# Moves one batch from the journal to the slots. While there is more, it returns the cursor to go on from.
_FINISH = f"""
local cursor, batch_rows, batch_bytes = ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])
if not journal then return {DONE} end
if redis.call('HEXISTS', journal_key, '{SEAL}') == 0 then
  return redis.error_reply('it is damaged: rows are missing, as when the server evicts keys')
end
redis.call('PERSIST', journal_key)  -- even a full Redis allows this write, and then the rest of the script
local count = math.ceil(math.min(batch_rows, batch_bytes / row_bytes) / block_rows)
local page = redis.call('HSCAN', journal_key, cursor, 'COUNT', integer(count))
local blocks, names = {{}}, {{}}
for at = 1, #page[2], 2 do
  local name, records = page[2][at], page[2][at + 1]
  if name ~= '{SEAL}' then
    names[#names + 1] = name
    blocks[2 * #names - 1], blocks[2 * #names] = name, records
  end
end
write_slots(blocks, 1)
call_with_all('HDEL', journal_key, names, 1)
if redis.call('HLEN', journal_key) > 1 then return page[1] end
close_journal('closed', journal)
return {DONE}
"""
FINISH = _GUARD + _JOURNAL + _FINISH

_TAKE_LEASE = f"""
local milliseconds = ARGV[3]
if journal then return {UNFINISHED} end
if must_wait then return {WAIT} end
redis.call('SET', lease_key, writer, 'PX', milliseconds)
return {DONE}
"""
TAKE_LEASE = _GUARD + _LEASE + _TAKE_LEASE

# Clearing counts as an edit, so that handles detect a restart which brings the rows back.
_CLEAR = f"""
if journal then return {UNFINISHED} end
if must_wait then return {WAIT} end
local new_first = math.min(tonumber(ARGV[3]), next_key)
if new_first <= first then return {DONE} end
redis.call('PERSIST', meta_key)  -- even a full Redis allows this write, and then the rest of the script
redis.call('HSET', meta_key, 'first', integer(new_first), 'edits', integer(edits + 1))
if new_first == next_key then redis.pcall('UNLINK', rows_key) end
return {DONE}
"""
CLEAR = _GUARD + _LEASE + _CLEAR

_RETURN_LEASE = f"""
if lease_holder == writer then redis.call('DEL', lease_key) end
return {DONE}
"""
RETURN_LEASE = _GUARD + _LEASE + _RETURN_LEASE

_SET_NOTES = f"""
local seen_notes, notes = ARGV[3], ARGV[4]
if (redis.call('HGET', meta_key, 'notes') or '') ~= seen_notes then return {OUTDATED} end
redis.call('HSET', meta_key, 'notes', notes)
return {DONE}
"""
SET_NOTES = _GUARD + _SET_NOTES

# The arguments are the run and position of the last change that the writer saw, and then the chunks of the state.
_SET_SAMPLER = f"""
if not has_happened(ARGV[3], ARGV[4]) then return {OUTDATED} end
local pieces = #ARGV - 4
redis.call('RPUSH', draft_key, unpack(ARGV, 5))
redis.call('LTRIM', draft_key, -pieces, -1)  -- a script that was cut short may have left some
redis.call('RENAME', draft_key, sampler_key)
return {DONE}
"""
SET_SAMPLER = _GUARD + _HISTORY + _SET_SAMPLER

_DELETE = f"""
redis.call('UNLINK', unpack(KEYS))
return {DONE}
"""
DELETE = _GUARD + _DELETE
