package rows

import "sync"

// groupNumbers gives each value of the group column a number. Integers go by their
// decimal text, so that 7 in Parquet and in CSV are one group.
type groupNumbers struct {
	mu      sync.Mutex
	byValue map[string]int32
}

func (g *groupNumbers) of(value []byte) int32 {
	g.mu.Lock()
	defer g.mu.Unlock()
	number, ok := g.byValue[string(value)]
	if !ok {
		if g.byValue == nil {
			g.byValue = make(map[string]int32)
		}
		number = int32(len(g.byValue))
		g.byValue[string(value)] = number
	}
	return number
}

// Renumber counts groups from 0 in the order of their first rows, whichever worker met
// them first.
func (g *groupNumbers) Renumber(groups []int32) {
	rank := make([]int32, len(g.byValue)) // from 1; 0 is a group not yet met
	var met int32
	for i, number := range groups {
		if rank[number] == 0 {
			met++
			rank[number] = met
		}
		groups[i] = rank[number] - 1
	}
}
