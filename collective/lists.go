package collective

import "slices"

// lists holds many short lists of numbers in one allocation.
type lists struct {
	values []int32
	ends   []int32
}

// add appends to the list that the next call of end completes.
func (l *lists) add(value int32) { l.values = append(l.values, value) }

func (l *lists) end() { l.ends = append(l.ends, int32(len(l.values))) }

func (l *lists) of(i int32) []int32 {
	if i == 0 {
		return l.values[:l.ends[0]]
	}
	return l.values[l.ends[i-1]:l.ends[i]]
}

// transpose returns, for each value below n, the lists that hold it, ascending.
func (l *lists) transpose(n int) lists {
	t := lists{make([]int32, len(l.values)), make([]int32, n)}
	for _, value := range l.values {
		t.ends[value]++
	}
	var sum int32
	for value, count := range t.ends {
		t.ends[value], sum = sum, sum+count
	}
	for i := range int32(len(l.ends)) {
		for _, value := range l.of(i) {
			t.values[t.ends[value]] = i
			t.ends[value]++
		}
	}
	return t
}

func reversed(s []int32) []int32 {
	s = slices.Clone(s)
	slices.Reverse(s)
	return s
}

func widened(s []int32) []int {
	wide := make([]int, len(s))
	for i, v := range s {
		wide[i] = int(v)
	}
	return wide
}
