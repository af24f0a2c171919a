package offload

// random is a linear congruential generator with Knuth's constants.
type random uint64

func (r *random) below(n int) int {
	*r = *r*6364136223846793005 + 1442695040888963407
	return int(uint64(*r>>32) * uint64(n) >> 32)
}
