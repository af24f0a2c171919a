package parquet

import (
	"slices"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/format"

	"github.com/lockstep/lockstep/lengths/internal/fault"
)

// values are the items that are left to read in a page of lists. Each method moves past the next
// n items, and reports false if the page has fewer.
type values interface {
	skip(n int) bool
	countZeros(n int) (zeros int, ok bool)
	appendTo(items []float64, n int) (_ []float64, ok bool)
}

func (r *pageReader) valuesIn(data []byte, e format.Encoding) (values, error) {
	t := r.leaf.Type()
	switch {
	case len(data) == 0:
		return new(plainValues[int32]), nil
	case e == format.RLEDictionary, e == format.PlainDictionary: //nolint:staticcheck // older files have it
		return indexedValues{newRuns(data[1:], int(min(data[0], 32))), r.dictionary}, nil
	}
	decoded, err := t.Decode(t.NewValues(r.values[:0], nil), data, parquet.LookupEncoding(e))
	if err != nil {
		return nil, fault.OfLibrary(err)
	}
	r.values, _ = decoded.Data()
	switch t.Kind() {
	case parquet.Boolean:
		return indexedValues{&runs{width: 1, left: 8 * len(r.values), packed: r.values}, []float64{0, 1}}, nil
	case parquet.Int32:
		return &plainValues[int32]{decoded.Int32()}, nil
	case parquet.Int64:
		return &plainValues[int64]{decoded.Int64()}, nil
	case parquet.Float:
		return &plainValues[float32]{decoded.Float()}, nil
	case parquet.Double:
		return &plainValues[float64]{decoded.Double()}, nil
	default:
		return nil, fault.Unsupported("a mask or a list of tokens of the type %v", t)
	}
}

type plainValues[T int32 | int64 | float32 | float64] struct{ rest []T }

func (p *plainValues[T]) take(n int) (taken []T, ok bool) {
	if n > len(p.rest) {
		return nil, false
	}
	taken, p.rest = p.rest[:n], p.rest[n:]
	return taken, true
}

func (p *plainValues[T]) skip(n int) bool {
	_, ok := p.take(n)
	return ok
}

func (p *plainValues[T]) countZeros(n int) (zeros int, ok bool) {
	numbers, ok := p.take(n)
	for _, number := range numbers {
		if number == 0 {
			zeros++
		}
	}
	return zeros, ok
}

func (p *plainValues[T]) appendTo(items []float64, n int) ([]float64, bool) {
	numbers, ok := p.take(n)
	for _, number := range numbers {
		items = append(items, float64(number))
	}
	return items, ok
}

// indexedValues are stored as indices into a dictionary.
type indexedValues struct {
	indices    *runs
	dictionary []float64
}

func (x indexedValues) skip(n int) bool { return x.indices.skip(n) }

func (x indexedValues) countZeros(n int) (zeros int, ok bool) {
	for n > 0 {
		i, same := x.indices.take(n)
		if i == broken || i >= len(x.dictionary) {
			return 0, false
		}
		if n -= same; x.dictionary[i] == 0 {
			zeros += same
		}
	}
	return zeros, true
}

func (x indexedValues) appendTo(items []float64, n int) ([]float64, bool) {
	for n > 0 {
		i, same := x.indices.take(n)
		if i == broken || i >= len(x.dictionary) {
			return items, false
		}
		items, n = appendCopies(items, x.dictionary[i], same), n-same
	}
	return items, true
}

func appendCopies(items []float64, item float64, n int) []float64 {
	items = slices.Grow(items, n)
	for range n {
		items = append(items, item)
	}
	return items
}
