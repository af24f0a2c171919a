package checkpoint

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

const maxMeshRanks = 1 << 15

// A Mesh is a grid of ranks. They are numbered with TP changing fastest and Replicas slowest.
type Mesh struct{ Replicas, PP, FSDP, EP, TP int }

// ParseMesh reads a list such as "tp=8,replicas=16". An axis that it leaves out has size 1.
func ParseMesh(text string) (Mesh, error) {
	m := Mesh{1, 1, 1, 1, 1}
	axes := map[string]*int{"replicas": &m.Replicas, "dp": &m.Replicas, "pp": &m.PP, "fsdp": &m.FSDP, "ep": &m.EP, "tp": &m.TP}
	var given []*int
	for item := range strings.SplitSeq(text, ",") {
		name, value, _ := strings.Cut(item, "=")
		name = strings.ToLower(strings.TrimSpace(name))
		axis := axes[name]
		size, err := strconv.Atoi(strings.TrimSpace(value))
		switch {
		case axis == nil:
			return m, fmt.Errorf("%q is not one of fsdp=N, tp=N, pp=N, ep=N and replicas=N", item)
		case slices.Contains(given, axis):
			return m, fmt.Errorf("%s is given twice", name)
		case err != nil || size < 1:
			return m, fmt.Errorf("%s must be a whole number of at least 1, not %q", name, value)
		case size > maxMeshRanks/m.Size():
			return m, fmt.Errorf("%s has more than the limit of %d ranks", text, maxMeshRanks)
		}
		*axis, given = size, append(given, axis)
	}
	return m, nil
}

// Size returns the number of ranks.
func (m Mesh) Size() int { return m.Replicas * m.PP * m.FSDP * m.EP * m.TP }

func (m Mesh) rank(replica, stage, fsdp, ep, tp int) int {
	return (((replica*m.PP+stage)*m.FSDP+fsdp)*m.EP+ep)*m.TP + tp
}
