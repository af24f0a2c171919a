package cli

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/lockstep/lockstep/launch"
)

// logFlags say, in torchrun's words, which output goes to the console and which to files.
type logFlags struct {
	dir            string
	tee, redirects streamsFlag
	only           []int
}

func (l *logFlags) register(flags *pflag.FlagSet) {
	flags.StringVar(&l.dir, "log-dir", "", "also write each rank's output to files in this `directory`")
	flags.VarP(&l.tee, "tee", "t", "streams for both files and console: 1 stdout, 2 stderr, 3 both, or by local rank as in 0:3,1:2")
	flags.VarP(&l.redirects, "redirects", "r", "streams for files alone, written as for --tee")
	flags.Var((*rankList)(&l.only), "local-ranks-filter", "show only these local `ranks`, as in 0,1")
}

func (l *logFlags) validate() error {
	if len(l.only) > 0 && slices.Min(l.only) < 0 {
		return fmt.Errorf("--local-ranks-filter has %d, but ranks count from 0", slices.Min(l.only))
	}
	return nil
}

func (l *logFlags) warn(cmd *cobra.Command, job launch.Job) {
	most := 0
	for _, role := range job.Roles {
		most += role.Count
	}
	if len(l.only) > 0 && slices.Min(l.only) >= most {
		warn(cmd, "--local-ranks-filter hides all output, since the last local rank is %d", most-1)
	}
}

// directory returns where the logs go, if any are asked for.
func (l *logFlags) directory() string {
	if l.dir == "" && (l.tee.any() || l.redirects.any()) {
		return filepath.Join(os.TempDir(), fmt.Sprint("lockstep-logs-", os.Getuid()))
	}
	return l.dir
}

func (l *logFlags) hidden() map[int]launch.Streams {
	hide := map[int]launch.Streams{}
	for _, rank := range slices.Concat([]int{launch.OtherRanks}, l.only, slices.Collect(maps.Keys(l.tee)), slices.Collect(maps.Keys(l.redirects))) {
		hide[rank] = l.redirects.of(rank) &^ l.tee.of(rank)
		if len(l.only) > 0 && !slices.Contains(l.only, rank) {
			hide[rank] = launch.Stdout | launch.Stderr
		}
	}
	return hide
}

// A streamsFlag is a set of streams for all ranks, or for each of some local ranks.
type streamsFlag map[int]launch.Streams

func (s *streamsFlag) Type() string   { return "streams" }
func (s *streamsFlag) String() string { return "" }

func (s *streamsFlag) Set(text string) error {
	*s = streamsFlag{}
	for part := range strings.SplitSeq(text, ",") {
		rank := launch.OtherRanks
		if number, streams, byRank := strings.Cut(part, ":"); byRank {
			if rank, _ = strconv.Atoi(number); rank < 0 || strconv.Itoa(rank) != number {
				return fmt.Errorf("%q is not a local rank", number)
			}
			part = streams
		}
		if len(part) != 1 || part < "0" || part > "3" {
			return fmt.Errorf("%q is not 0 for no stream, 1 for stdout, 2 for stderr or 3 for both", part)
		}
		(*s)[rank] = launch.Streams(part[0] - '0')
	}
	return nil
}

func (s streamsFlag) of(rank int) launch.Streams { return s[rank] | s[launch.OtherRanks] }

func (s streamsFlag) any() bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(s)), func(streams launch.Streams) bool { return streams != 0 })
}
