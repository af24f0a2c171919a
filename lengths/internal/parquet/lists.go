package parquet

import (
	"errors"
	"io"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/format"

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

func (l *lists) next(v *column.Value) error {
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
		case level < full:
			zeros = n
		case l.pages.isMask:
			if zeros = l.page.zeros(n); zeros == broken {
				return fault.Damaged("a page of the mask lacks some of its values")
			}
		}
		v.Tally.Items += n
		v.Tally.Zeros += zeros
	}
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

// A zeroReader reads a page's next n values, and counts those that are 0 or false. It returns
// broken if there are not so many.
type zeroReader func(n int) int

func (r *pageReader) zerosIn(data []byte, e format.Encoding) (zeroReader, error) {
	t := r.leaf.Type()
	switch {
	case len(data) == 0:
		return zerosOf[byte](nil), nil
	case e == format.RLEDictionary, e == format.PlainDictionary: //nolint:staticcheck // older files have it
		return zerosByIndex(newRuns(data[1:], int(min(data[0], 32))), r.dictionary), nil
	}
	values, err := t.Decode(t.NewValues(r.values[:0], nil), data, parquet.LookupEncoding(e))
	if err != nil {
		return nil, fault.OfLibrary(err)
	}
	r.values, _ = values.Data()
	switch t.Kind() {
	case parquet.Boolean:
		return zerosByIndex(&runs{width: 1, left: 8 * len(r.values), packed: r.values}, []int{1, 0}), nil
	case parquet.Int32:
		return zerosOf(values.Int32()), nil
	case parquet.Int64:
		return zerosOf(values.Int64()), nil
	case parquet.Float:
		return zerosOf(values.Float()), nil
	case parquet.Double:
		return zerosOf(values.Double()), nil
	default:
		return nil, fault.Unsupported("a mask of %v", t)
	}
}

func zerosOf[T byte | int32 | int64 | float32 | float64](numbers []T) zeroReader {
	return func(n int) (zeros int) {
		if n > len(numbers) {
			return broken
		}
		for _, number := range numbers[:n] {
			if number == 0 {
				zeros++
			}
		}
		numbers = numbers[n:]
		return zeros
	}
}

// zerosByIndex reads indices into a dictionary, whose entries are 1 where the value is zero.
func zerosByIndex(indices *runs, dictionary []int) zeroReader {
	return func(n int) (zeros int) {
		for n > 0 {
			i, same := indices.take(n)
			if i == broken || i >= len(dictionary) {
				return broken
			}
			zeros, n = zeros+same*dictionary[i], n-same
		}
		return zeros
	}
}
