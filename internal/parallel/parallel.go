// Package parallel splits a loop between threads.
package parallel

import (
	"runtime"
	"sync"
)

// maxSpans bounds the memory of callers that keep a table for each span.
const maxSpans = 16

// A Span is the part [Low, High) of a loop.
type Span struct{ Low, High int }

// Split cuts [0, n) into one consecutive span for each thread, using fewer threads where
// a span would be shorter than grain. There is always at least one span.
func Split(n, grain int) []Span {
	spans := make([]Span, max(1, min(runtime.GOMAXPROCS(0), maxSpans, n/max(grain, 1))))
	for i := range spans {
		spans[i] = Span{n * i / len(spans), n * (i + 1) / len(spans)}
	}
	return spans
}

// Map calls f on all inputs at once and returns the results in order.
func Map[In, Out any](inputs []In, f func(In) Out) []Out {
	results := make([]Out, len(inputs))
	Each(inputs, func(i int, in In) { results[i] = f(in) })
	return results
}

// Each calls f on all inputs at once and waits.
func Each[In any](inputs []In, f func(i int, in In)) {
	var wg sync.WaitGroup
	for i, in := range inputs {
		wg.Go(func() { f(i, in) })
	}
	wg.Wait()
}
