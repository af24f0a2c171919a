package report

import (
	"fmt"
	"slices"

	"github.com/lockstep/lockstep/cmd/lockstep/internal/report/page"
	"github.com/lockstep/lockstep/offload"
)

// The states of a resident tensor, as indices in residentKeys.
const (
	pinned = iota
	loaded
	arriving
)

var residentKeys = []page.Key{
	pinned:   {Ink: page.Neutral, Label: "pinned"},
	loaded:   {Ink: page.Main, Label: "loaded"},
	arriving: {Ink: page.Second, Label: "prefetching"},
}

// OffloadPage pictures an offload plan.
func OffloadPage(plan *offload.Plan, sizes map[string]int64, opts offload.Options) page.Page {
	s := plan.Summary
	transferSeconds := s.LoadSeconds + s.StoreSeconds
	moving, moved, transfers := "loading", "loaded", "loads"
	if s.Writes {
		moving, moved, transfers = "moving", "loaded and stored", "loads and stores"
	}
	p := page.Page{
		Headline: fmt.Sprintf("%s of tensors run in %s, %s %s an iteration", size(s.TensorBytes), size(s.ArenaBytes), moving, size(s.MovedBytes())),
		Comparisons: []page.Comparison{
			compare("Bytes "+moved+" in an iteration", size, s.MinMovedBytes, s.MovedBytes(),
				baseline[int64]{"Static pinning", s.StaticBytes}, baseline[int64]{"Belady", s.BeladyBytes}, baseline[int64]{"FIFO", s.FIFOBytes}),
			compare("Time of an iteration with these "+transfers+" (modelled)", modelledTime, max(transferSeconds, s.ComputeSeconds), s.Seconds,
				baseline[float64]{"No overlap", transferSeconds + s.ComputeSeconds}),
		},
	}
	if len(plan.Steps) == 0 {
		return p
	}
	steps, stays := page.Axis{Label: "step", Max: float64(len(plan.Steps))}, staysOf(plan)
	if len(stays) <= page.MaxBlocks {
		p.Charts = append(p.Charts, arenaMap(stays, sizes, steps, s.ArenaBytes))
	}
	p.Charts = append(p.Charts, residentBytes(stays, sizes, steps, opts.Budget), loadedBytes(plan, sizes, steps))
	if s.Writes {
		p.Charts = append(p.Charts, storedBytes(plan, sizes, steps))
	}
	return p
}

// A stay is some steps for which a tensor is in one place and one state.
type stay struct {
	offload.Place
	from, until, state int
}

func staysOf(plan *offload.Plan) (stays []stay) {
	type open struct {
		offload.Place
		from, due int
	}
	held, end := map[string]open{}, len(plan.Steps)
	leave := func(tensor string, until, state int) {
		o := held[tensor]
		due := min(o.due, until)
		if o.from < due {
			stays = append(stays, stay{o.Place, o.from, due, arriving})
		}
		if due < until {
			stays = append(stays, stay{o.Place, due, until, state})
		}
	}

	// A load near the end may be due in the next iteration, and so is under way when this one starts.
	carried, moves := map[string]int{}, map[string]bool{}
	for i, step := range plan.Steps {
		for _, load := range step.Load {
			if moves[load.Tensor] = true; load.Due < i {
				carried[load.Tensor] = load.Due
			}
		}
	}
	for _, place := range plan.Resident {
		held[place.Tensor] = open{place, 0, carried[place.Tensor]}
	}
	for i, step := range plan.Steps {
		for _, tensor := range step.Evict {
			leave(tensor, i, loaded)
		}
		for _, load := range step.Load {
			if held[load.Tensor] = (open{load.Place, i, load.Due}); load.Due < i {
				held[load.Tensor] = open{load.Place, i, end}
			}
		}
	}
	for _, place := range plan.Resident {
		if moves[place.Tensor] {
			leave(place.Tensor, end, loaded)
		} else {
			leave(place.Tensor, end, pinned)
		}
	}
	return stays
}

func bytesAxis(length int64) page.Axis {
	return axisIn(length, 1024, "bytes", "KiB", "MiB", "GiB", "TiB", "PiB")
}

func arenaMap(stays []stay, sizes map[string]int64, steps page.Axis, arena int64) page.Chart {
	m := page.Map{
		Title: "What lies where", Caption: "Each block is a tensor in the arena. Point at one for its name.",
		X: steps, Y: bytesAxis(arena), Legend: residentKeys,
	}
	m.Y.Label = "offset, in " + m.Y.Label
	for _, s := range stays {
		m.Blocks = append(m.Blocks, page.Block{
			Left: float64(s.from), Right: float64(s.until), Low: float64(s.Offset), High: float64(s.Offset + sizes[s.Tensor]),
			Ink: residentKeys[s.state].Ink, Note: s.Tensor + ": " + size(sizes[s.Tensor]),
		})
	}
	return m.Chart()
}

func residentBytes(stays []stay, sizes map[string]int64, steps page.Axis, budget int64) page.Chart {
	bytes := make([][]float64, len(residentKeys))
	for state := range bytes {
		bytes[state] = make([]float64, int(steps.Max)+1)
	}
	for _, s := range stays {
		bytes[s.state][s.from] += float64(sizes[s.Tensor])
		bytes[s.state][s.until] -= float64(sizes[s.Tensor])
	}
	for state, changes := range bytes {
		for i := 1; i < len(changes); i++ {
			changes[i] += changes[i-1]
		}
		bytes[state] = changes[:len(changes)-1]
	}
	return page.Columns{
		Title: "Resident bytes", Caption: "What the arena holds while each step runs.",
		X: steps, Y: bytesAxis(budget), Legend: residentKeys, Values: bytes,
		Limit: float64(budget), LimitText: "budget " + size(budget),
		Note: func(i int) string {
			return fmt.Sprintf("step %d: %s pinned, %s loaded, %s prefetching", i,
				size(int64(bytes[pinned][i])), size(int64(bytes[loaded][i])), size(int64(bytes[arriving][i])))
		},
	}.Chart()
}

func loadedBytes(plan *offload.Plan, sizes map[string]int64, steps page.Axis) page.Chart {
	bytes, loads := make([]float64, len(plan.Steps)), make([]int, len(plan.Steps))
	for i, step := range plan.Steps {
		loads[i] = len(step.Load) - len(step.Blank)
		for _, load := range step.Load {
			bytes[i] += float64(sizes[load.Tensor])
		}
		for _, tensor := range step.Blank {
			bytes[i] -= float64(sizes[tensor])
		}
	}
	return transferChart("load", residentKeys[loaded], bytes, loads, steps)
}

func storedBytes(plan *offload.Plan, sizes map[string]int64, steps page.Axis) page.Chart {
	bytes, stores := make([]float64, len(plan.Steps)), make([]int, len(plan.Steps))
	for i, step := range plan.Steps {
		stores[i] = len(step.Store)
		for _, tensor := range step.Store {
			bytes[i] += float64(sizes[tensor])
		}
	}
	return transferChart("store", page.Key{Ink: page.Second, Label: "stored"}, bytes, stores, steps)
}

// transferChart draws the bytes and the number of the loads, or of the stores, at each step.
func transferChart(noun string, key page.Key, bytes []float64, counts []int, steps page.Axis) page.Chart {
	y := bytesAxis(int64(slices.Max(bytes)))
	y.Max = 0 // to fit the means, if steps are averaged
	return page.Columns{
		Title: "Bytes " + key.Label + " by step", Caption: "The " + noun + "s that start before each step.",
		X: steps, Y: y, Legend: []page.Key{key}, Values: [][]float64{bytes},
		Note: func(i int) string {
			return fmt.Sprintf("step %d: %s in %s", i, size(int64(bytes[i])), count(counts[i], noun))
		},
	}.Chart()
}
