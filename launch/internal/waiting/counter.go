package waiting

import (
	"cmp"
	"maps"
	"slices"
)

// All times in this file are in microseconds.
const (
	// maxBins is the largest number of bins in a rank's timeline. The report draws one column for each bin.
	maxBins = 160
	// initialBinWidth is doubled whenever the job outgrows maxBins.
	initialBinWidth = 1000

	// recorderSize is how many operations PyTorch's flight recorder keeps by default. If some ranks reported
	// a collective much longer ago than that, the remaining ranks will never report it.
	recorderSize = 2000

	// clockDriftPerReport is how much the estimate of a clock's offset may grow with each report. At one
	// report a second, that follows a clock which is slow by 10 parts in a million.
	clockDriftPerReport = 10

	// durationNoise is the difference between two ranks' durations of a collective that means nothing.
	durationNoise = 1000
)

// An arrival is one rank's part in a collective that has finished.
type arrival struct {
	rank          int
	called        int64 // when the rank made the call, by the launcher's clock
	duration      int64 // from the call to its end, or -1 if that is not known
	untilNextCall int64 // from the call to the rank's next call, or -1 if that is not known
}

// A waitCounter adds up how long each rank has waited. Its memory does not grow with the number of steps.
type waitCounter struct {
	clockOffsets map[string]int64 // by node, what to add to the node's time to get the launcher's
	// incomplete holds the collectives that only some members have reported, by group and sequence number.
	incomplete map[string]map[int64][]arrival
	ranks      []rankWaits

	// start and end bound the collectives that have been counted. Like the bins, they are in job time,
	// which leaves out jobSuspensions.
	start, end     int64
	binWidth       int64
	jobSuspensions spans // the times in which all running ranks were suspended

	// After a rank has reported a suspension, complete collectives are kept in deferred, and are counted
	// only at deferUntil. That time is 0 while nothing is being deferred.
	deferred   [][]arrival
	deferUntil int64
}

// rankWaits holds the sums for one rank.
type rankWaits struct {
	collectives int
	waited      int64
	waitedFor   map[int]int64 // the parts of waited, by the rank that arrived last
	bins        [maxBins]int64
	suspensions spans

	// delayCaused sums the mean wait of the other members, over the collectives at which this rank arrived last.
	delayCaused int64
	// longestDelays are the two largest terms of that sum.
	longestDelays [2]int64
}

// recurringDelay returns the delay that a rank has caused, without the two longest delays. Those may have
// been a checkpoint or an evaluation, which do not make the rank a straggler.
func (r *rankWaits) recurringDelay() int64 {
	return r.delayCaused - r.longestDelays[0] - r.longestDelays[1]
}

func newWaitCounter(ranks int) waitCounter {
	return waitCounter{
		clockOffsets: map[string]int64{},
		incomplete:   map[string]map[int64][]arrival{},
		ranks:        make([]rankWaits, ranks),
		binWidth:     initialBinWidth,
	}
}

// updateClockOffset estimates the offset of a node's clock, and returns the estimate. The apparent delay of
// a report is the offset plus the time that the report was under way, so the smallest apparent delay is
// the best estimate.
func (c *waitCounter) updateClockOffset(node string, apparentDelay int64) int64 {
	offset := apparentDelay
	if before, known := c.clockOffsets[node]; known {
		offset = min(apparentDelay, before+clockDriftPerReport)
	}
	c.clockOffsets[node] = offset
	return offset
}

// addArrival records one rank's part in a collective, and counts the collective once all members have reported it.
func (c *waitCounter) addArrival(group string, members int, seq int64, a arrival) {
	if members < 2 {
		return
	}
	incomplete := c.incomplete[group]
	if incomplete == nil {
		incomplete = map[int64][]arrival{}
		c.incomplete[group] = incomplete
	}
	if n := len(incomplete[seq]); n > 0 && incomplete[seq][n-1].rank == a.rank {
		return // NCCL records each part of a coalesced call under the same sequence number.
	}
	if incomplete[seq] = append(incomplete[seq], a); len(incomplete[seq]) == members {
		if c.deferUntil == 0 {
			c.countCollective(incomplete[seq])
		} else {
			c.deferred = append(c.deferred, incomplete[seq])
		}
		delete(incomplete, seq)
	} else if len(incomplete) > 4*recorderSize { // This leaves at most 3*recorderSize, so it runs seldom.
		maps.DeleteFunc(incomplete, func(other int64, _ []arrival) bool { return other < seq-2*recorderSize || other > seq+recorderSize })
	}
}

// countCollective adds up each member's wait for the member that arrived last.
//
// A collective ends for all members at once. So if the durations are known, their differences are the waits,
// even if the nodes' clocks disagree. A rank that made its next call in the meantime was not held up, and
// a rank does not wait while it is suspended.
func (c *waitCounter) countCollective(arrivals []arrival) {
	byCallTime := func(a, b arrival) int { return cmp.Compare(a.called, b.called) }
	last := slices.MaxFunc(arrivals, byCallTime)
	shortest := slices.MinFunc(arrivals, func(a, b arrival) int { return cmp.Compare(a.duration, b.duration) })
	durationsKnown := shortest.duration >= 0
	if durationsKnown && last.duration > 2*shortest.duration+durationNoise {
		last = shortest // The clocks are wrong about which rank arrived last.
	}
	if c.start == 0 {
		c.start = c.jobTime(slices.MinFunc(arrivals, byCallTime).called)
	}
	end := c.jobTime(last.called)
	c.extendBins(end)

	var sum int64
	for _, a := range arrivals {
		wait := last.called - a.called
		if durationsKnown {
			wait = a.duration - last.duration
		}
		r := &c.ranks[a.rank]
		if r.collectives++; wait <= 0 || 0 <= a.untilNextCall && a.untilNextCall < wait {
			continue
		}
		wait -= r.suspensions.overlap(last.called-wait, last.called)
		if r.waitedFor == nil {
			r.waitedFor = map[int]int64{}
		}
		sum, r.waited = sum+wait, r.waited+wait
		r.waitedFor[last.rank] += wait
		from, to := max(end-wait-c.start, 0), end-c.start
		for bin := from / c.binWidth; bin < maxBins && bin*c.binWidth < to; bin++ {
			r.bins[bin] += min(to, (bin+1)*c.binWidth) - max(from, bin*c.binWidth)
		}
	}
	late, delay := &c.ranks[last.rank], sum/int64(len(arrivals)-1)
	late.delayCaused += delay
	late.longestDelays = [2]int64{max(late.longestDelays[0], delay), max(late.longestDelays[1], min(late.longestDelays[0], delay))}
}

// extendBins merges the bins in pairs until they cover the time up to end.
func (c *waitCounter) extendBins(end int64) {
	for c.end = max(c.end, end); (c.end-c.start)/c.binWidth >= maxBins; c.binWidth *= 2 {
		for i := range c.ranks {
			var merged [maxBins]int64
			for bin, waited := range c.ranks[i].bins {
				merged[bin/2] += waited
			}
			c.ranks[i].bins = merged
		}
	}
}
