package slurm

import (
	"math"
	"regexp"
	"strconv"
	"strings"

	"github.com/lockstep/lockstep/cluster"
)

// A record is one line of `scontrol --oneliner show`. Slurm's JSON would be easier to read, but
// needs an optional plugin and changes from one release to the next.
type record map[string]string

// parseRecords reads lines of Key=value words. Free text, such as a node's Reason or Comment,
// comes after the keys that matter here and may look like one, so a key's first value counts.
func parseRecords(text string) (records []record) {
	for line := range strings.Lines(text) {
		r := record{}
		for word := range strings.FieldsSeq(line) {
			key, value, ok := strings.Cut(word, "=")
			if _, seen := r[key]; ok && !seen {
				r[key] = value
			}
		}
		if len(r) > 0 {
			records = append(records, r)
		}
	}
	return records
}

// number returns 0 for a key that is missing or is not a count.
func (r record) number(key string) float64 {
	n, _ := strconv.ParseUint(r[key], 10, 32)
	return float64(n)
}

// gresEntry matches the forms in which nodes, jobs and steps list a generic resource:
//
//	gpu:a100:4(S:0-1)   gpu:(null):2(IDX:0,3)   ssd(CNT:1)   gres:gpu:2   gres/gpu=2   fpga
var (
	gresEntry  = regexp.MustCompile(`^(?:gres[:/])?([^:=()]+).*?(?:[:=](\d+)([KMGTP]?))?$`)
	gresCount  = regexp.MustCompile(`\(CNT(:\w+)\)`)
	gresDetail = regexp.MustCompile(`\([^)]*\)|N/A`)
)

// parseGRES sums a list of generic resources by name, over their types.
func parseGRES(list string) (r cluster.Resources) {
	list = gresDetail.ReplaceAllString(gresCount.ReplaceAllString(list, "$1"), "")
	for entry := range strings.SplitSeq(list, ",") {
		match := gresEntry.FindStringSubmatch(entry)
		if match == nil {
			continue
		}
		name, count := match[1], 1.0
		if n, err := strconv.ParseUint(match[2], 10, 64); err == nil {
			count = float64(n)
		}
		if suffix := match[3]; suffix != "" {
			count *= float64(uint64(1024) << (10 * strings.Index("KMGTP", suffix)))
		}
		switch {
		case name == "gpu":
			r.GPUs += count
		case r.Custom == nil:
			r.Custom = map[string]float64{name: count}
		default:
			r.Custom[name] += count
		}
	}
	return r
}

// countIDs counts the members of a list such as "0-3,8".
func countIDs(list string) (count float64) {
	for span := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(span, "-")
		if !isRange {
			to = from
		}
		first, err1 := strconv.ParseUint(from, 10, 32)
		last, err2 := strconv.ParseUint(to, 10, 32)
		if err1 == nil && err2 == nil && first <= last {
			count += float64(last - first + 1)
		}
	}
	return count
}

// A holding is what a job has on each of some nodes.
type holding struct {
	hostlist string
	each     cluster.Resources
}

var holdingLine = regexp.MustCompile(`(?m)^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=\S+ GRES=(\S*)`)

// parseHoldings reads the output of `scontrol --details show job`.
func parseHoldings(text string) (holdings []holding) {
	for _, match := range holdingLine.FindAllStringSubmatch(text, -1) {
		each := parseGRES(match[3])
		each.CPUs = countIDs(match[2])
		holdings = append(holdings, holding{match[1], each})
	}
	return holdings
}

var gpuEntry = regexp.MustCompile(`\bgpu:([^:,\s]+)`)

// onlyType leaves no GPUs in some text but those of one type, unless that is "".
func onlyType(text, gpuType string) string {
	return gpuEntry.ReplaceAllStringFunc(text, func(entry string) string {
		if gpuType == "" || entry == "gpu:"+gpuType {
			return entry
		}
		return "other_" + entry
	})
}

var threadsAskedFor = regexp.MustCompile(`\bReqB:S:C:T=\S+:(\d+)\s`)

// usableCPUs counts what a job's steps can ask for on a node. The job lists every thread of its
// cores, even if it may use only some of each, as under --hint=nomultithread.
func usableCPUs(threads float64, job string, node record) float64 {
	if match := threadsAskedFor.FindStringSubmatch(job); match != nil {
		if asked, _ := strconv.ParseFloat(match[1], 64); 0 < asked && asked < node.number("ThreadsPerCore") {
			return math.Ceil(threads/node.number("ThreadsPerCore")) * asked
		}
	}
	return threads
}
