// Package defaults has the planners' settings that the command shows in its help.
package defaults

import "time"

// Of the ordering of collectives.
const (
	MinEffort = 1 // no search: for some hundred thousand tasks in about a second
	Effort    = 5
	MaxEffort = 9
)

// Of weight transfers.
const (
	BucketSize = 64 << 20
	Bandwidth  = 25_000_000_000 // bytes a second: 200 Gbit/s
	Latency    = 50 * time.Microsecond
)
