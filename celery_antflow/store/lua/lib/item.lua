-- Where the state machine tells a pipeline what happens to the calls that have an `item`.

-- The call was granted a place (a need with `keep`).
function Item.on_place(call, need) end

-- The call's record has changed, and is about to be written.
function Item.on_save(call) end

-- The call is over, and still holds its permits. It was dropped with `fate`, or it left, with the
-- worker's account of its `error` if it failed.
function Item.on_end(call, fate, error) end

-- Whether the call did its work, so that the death of its worker need not fail or repeat it.
function Item.has_finished(call) return false end

-- A timer set with `Timer.at('item', argument, due)` is due.
function Item.on_timer(argument) end
