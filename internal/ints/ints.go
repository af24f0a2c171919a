// Package ints has the integer helpers that the planners share.
package ints

// CeilDiv divides a, which is not negative, by b and rounds up.
func CeilDiv[T int | int64](a, b T) T { return (a + b - 1) / b }

// Indices returns 0 to n-1.
func Indices(n int) []int32 {
	s := make([]int32, n)
	for i := range s {
		s[i] = int32(i)
	}
	return s
}
