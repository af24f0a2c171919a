package offload

func summarize(t *timetable, found results, least bounds) Summary {
	s := Summary{
		Tensors: len(t.tensors), MinBudget: t.minimum, Prefetch: t.prefetch,
		Writes: t.writes, MinLoadedBytes: least.loaded, MinMovedBytes: least.moved,
		BestBytes: found.best.moved, BeladyBytes: found.belady.moved,
		FIFOBytes: found.fifo.moved, StaticBytes: found.static.moved,
		Seconds: t.seconds(t.ticks),
	}
	for _, c := range t.chunks {
		s.TensorBytes += c.bytes
	}
	for _, stay := range t.stays {
		s.ArenaBytes = max(s.ArenaBytes, t.extent(stay).high)
		c := t.chunks[stay.chunk]
		if stay.pinned {
			s.PinnedBytes += c.bytes
		}
		if t.loaded(stay) {
			s.Loads, s.LoadedBytes = s.Loads+len(c.tensors), s.LoadedBytes+c.bytes
		}
		if t.stored(stay) {
			s.Stores, s.StoredBytes = s.Stores+len(c.tensors), s.StoredBytes+c.bytes
		}
	}
	s.LoadSeconds, s.StoreSeconds = t.seconds(s.LoadedBytes), t.seconds(s.StoredBytes)
	var compute int64
	for _, ticks := range t.computeTicks() {
		compute += ticks
	}
	s.ComputeSeconds = t.seconds(compute)
	return s
}
