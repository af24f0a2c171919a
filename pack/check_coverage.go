package pack

import (
	"errors"
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/internal/parallel"
)

// coverage checks that the plan's entries are the pieces that the dataset calls for, each
// once and with its true length. A piece is a whole sample unless it is truncated or split.
//
// Looking up each entry's row misses the cache every time, and would take longer than the
// planning did. So both sides are first read in order and compared by a sum of hashes, which
// a wrong plan matches with a chance of 2⁻⁶⁴. The lookups are needed only if they differ.
func (c *checker) coverage() error {
	d := demand{lengths: c.lengths, limit: c.limit(), tooLong: c.TooLong, dropped: c.droppedRows()}
	if len(c.plan.Filler) == 0 && c.plan.Summary.DropLastSamples == 0 && c.fingerprint() == d.fingerprint() {
		return nil
	}

	first := make([]int, len(c.lengths)+1) // the number of each row's first piece
	for row := range c.lengths {
		first[row+1] = first[row] + d.pieces(row)
	}
	planned := make([]bool, first[len(c.lengths)])
	for b := range c.count() {
		for i := c.plan.Offsets[b]; i < c.plan.Offsets[b+1]; i++ {
			row, start := int(c.plan.Samples[i]), c.start(i)
			if row < 0 || row >= len(c.lengths) {
				return fmt.Errorf("row %d does not exist", row)
			}
			piece := first[row] + int(start/d.limit)
			switch {
			case start < 0 || start%d.limit != 0 || piece >= first[row+1]:
				return fmt.Errorf("row %d has no piece to plan at token %d", row, start)
			case c.plan.Lengths[i] != d.length(row, start):
				return fmt.Errorf("row %d does not have the length %d", row, c.plan.Lengths[i])
			case c.isFiller(b):
			case planned[piece]:
				return fmt.Errorf("row %d is planned twice", row)
			default:
				planned[piece] = true
			}
		}
	}

	missing := 0
	for row := range c.lengths {
		for _, ok := range planned[first[row]:first[row+1]] {
			if !ok && !c.DropLast {
				return fmt.Errorf("row %d is lost", row)
			} else if !ok {
				missing++
			}
		}
	}
	if missing != c.plan.Summary.DropLastSamples {
		return errors.New("the summary miscounts what is left out")
	}
	return nil
}

// droppedRows marks the rows of groups that are dropped as too long.
func (c *checker) droppedRows() []bool {
	if !c.grouped() || c.TooLong != TooLongDrop || c.DivideGroups {
		return nil
	}
	members, shared := map[int32][]int32{}, map[int32]int{}
	for row, length := range c.lengths {
		if label := c.label(int32(row)); length > 0 {
			members[label] = append(members[label], length)
			shared[label] += int(c.shared(int32(row)))
		}
	}
	long, dropped := map[int32]bool{}, make([]bool, len(c.lengths))
	for label, lengths := range members {
		long[label] = c.used(lengths)-shared[label] > c.scope()*c.MaxTokens || slices.Max(lengths) > c.limit()
	}
	for row := range dropped {
		dropped[row] = long[c.label(int32(row))]
	}
	return dropped
}

// A demand is the pieces that a dataset calls for.
type demand struct {
	lengths []int32
	limit   int32
	tooLong TooLong
	dropped []bool
}

func (d *demand) pieces(row int) int {
	switch length := d.lengths[row]; {
	case length <= 0 || d.dropped != nil && d.dropped[row]:
		return 0
	case length <= d.limit:
		return 1
	case d.tooLong == TooLongDrop:
		return 0
	case d.tooLong == TooLongSplit:
		return int((length-1)/d.limit) + 1
	}
	return 1
}

func (d *demand) length(row int, start int32) int32 {
	length := d.lengths[row] - start
	if length > d.limit && d.tooLong != TooLongRefuse {
		return d.limit
	}
	return length
}

func (d *demand) fingerprint() uint64 {
	return sumOver(len(d.lengths), func(span parallel.Span) (sum uint64) {
		for row := span.Low; row < span.High; row++ {
			for piece := range int32(d.pieces(row)) {
				sum += hashPiece(int32(row), piece*d.limit, d.length(row, piece*d.limit))
			}
		}
		return sum
	})
}

func (c *checker) fingerprint() uint64 {
	return sumOver(len(c.plan.Samples), func(span parallel.Span) (sum uint64) {
		for i := int32(span.Low); int(i) < span.High; i++ {
			sum += hashPiece(c.plan.Samples[i], c.start(i), c.plan.Lengths[i])
		}
		return sum
	})
}

func sumOver(n int, f func(parallel.Span) uint64) (sum uint64) {
	for _, part := range parallel.Map(parallel.Split(n, 1<<15), f) {
		sum += part
	}
	return sum
}

// hashPiece ends in MurmurHash3's finalizer.
func hashPiece(row, start, length int32) uint64 {
	h := uint64(row)<<32 + uint64(uint32(length)) + (uint64(start)+1)*0xd6e8feb86659fd93
	h = (h ^ h>>33) * 0xff51afd7ed558ccd
	h = (h ^ h>>33) * 0xc4ceb9fe1a85ec53
	return h ^ h>>33
}
