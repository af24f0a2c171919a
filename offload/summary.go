package offload

func summarize(t *timetable, found results, bound int64) Summary {
	s := Summary{
		Tensors: len(t.tensors), MinBudget: t.minimum, Prefetch: t.prefetch,
		LoadedBytes: t.loaded, MinLoadedBytes: bound,
		BestBytes: found.best.loaded, BeladyBytes: found.belady.loaded,
		FIFOBytes: found.fifo.loaded, StaticBytes: found.static.loaded,
		Seconds: t.seconds(t.ticks), LoadSeconds: t.seconds(t.loaded),
	}
	for _, c := range t.chunks {
		s.TensorBytes += c.bytes
	}
	for _, stay := range t.stays {
		s.ArenaBytes = max(s.ArenaBytes, t.extent(stay).high)
		if c := t.chunks[stay.chunk]; stay.pinned {
			s.PinnedBytes += c.bytes
		} else {
			s.Loads += len(c.tensors)
		}
	}
	var compute int64
	for _, ticks := range t.computeTicks() {
		compute += ticks
	}
	s.ComputeSeconds = t.seconds(compute)
	return s
}
