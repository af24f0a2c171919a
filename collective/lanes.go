package collective

import "encoding/binary"

// lanes groups the tasks that have the same actors. A weight sync has many tasks but few lanes,
// and only the most urgent task of each lane competes for them.
type lanes struct {
	of      []int32 // by task
	actors  lists   // by lane
	byActor lists

	// steps estimates the work of a dispatch, in which an actor looks through its lanes after
	// each of its tasks.
	steps budget
}

func (p *problem) findLanes() *lanes {
	l, known := &lanes{of: make([]int32, len(p.cost))}, map[string]int32{}
	var key []byte
	for t := range l.of {
		actors := p.actors.of(int32(t))
		key = key[:0]
		for _, a := range actors {
			key = binary.AppendUvarint(key, uint64(a))
		}
		lane, ok := known[string(key)]
		if !ok {
			lane = int32(len(known))
			known[string(key)] = lane
			l.actors.values = append(l.actors.values, actors...)
			l.actors.end()
		}
		l.of[t] = lane
	}
	l.byActor = l.actors.transpose(len(p.names))
	for a := range int32(len(p.names)) {
		for _, lane := range l.byActor.of(a) {
			l.steps += budget(len(p.tasks.of(a)) * len(l.actors.of(lane)))
		}
	}
	return l
}
