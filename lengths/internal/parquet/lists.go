package parquet

import (
	"errors"
	"io"
	"math"

	"github.com/lockstep/lockstep/lengths/internal/column"
	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// lists finds the sizes of lists from their levels. Those are stored as runs, so a row costs a
// few steps however many tokens it has.
type lists struct {
	field
	pages      *pageReader
	page       page
	repetition int // the level of the current run
	same       int // levels left in that run
}

func (l *lists) next(v *column.Value, items *[]float64) error {
	*v = column.Value{Content: column.List}
	for started := false; ; started = true {
		if err := l.fill(); started && errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		most := 1
		if started {
			if most = l.same; l.repetition == 0 {
				return nil
			}
		}
		level, n := l.page.definitions.take(most)
		l.same -= n
		zeros := 0
		switch full := l.leaf.MaxDefinitionLevel(); {
		case l.repetition == broken, level == broken, level > full, !started && l.repetition > 0, started && level < l.itemLevel:
			return fault.Damaged("the levels of a list are inconsistent")
		case level < l.itemLevel-1:
			v.Content, n = column.Null, 0
		case level < l.itemLevel:
			n = 0
		case l.pages.needs.Items && v.Tally.Items+n > fault.MaxKeptTokens: // a few bytes can claim billions
			return fault.ErrTooManyTokens
		case level < full:
			if zeros = n; items != nil {
				*items = appendCopies(*items, math.NaN(), n)
			}
		case l.page.values != nil:
			var ok bool
			if zeros, ok = l.readValues(n, items); !ok {
				return fault.Damaged("a page of lists lacks some of its values")
			}
		}
		v.Tally.Items += n
		v.Tally.Zeros += zeros
	}
}

// readValues moves past n values. It decodes them only to keep them, or to count a mask's zeros.
func (l *lists) readValues(n int, items *[]float64) (zeros int, ok bool) {
	switch {
	case items != nil:
		start := len(*items)
		*items, ok = l.page.values.appendTo(*items, n)
		zeros, _ = (&plainValues[float64]{(*items)[start:]}).countZeros(n)
		return zeros, ok
	case l.pages.needs.Zeros:
		return l.page.values.countZeros(n)
	}
	return 0, l.page.values.skip(n)
}

// fill moves on to a run of repetition levels that has some left. A row may go on in the next page.
func (l *lists) fill() (err error) {
	if l.same > 0 {
		return nil
	}
	for l.page.left == 0 {
		if l.page, err = l.pages.next(); err != nil {
			return err
		}
	}
	l.repetition, l.same = l.page.repetitions.take(l.page.left)
	l.page.left -= l.same
	return nil
}
