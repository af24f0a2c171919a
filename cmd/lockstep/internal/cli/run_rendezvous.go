package cli

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/launch"
)

// The ports that torchrun defaults to.
const masterPort, c10dPort = 29500, 29400

// settleRendezvous checks a job whose nodes the user launches, and settles where they meet.
func (t *torchrunFlags) settleRendezvous(flags *pflag.FlagSet, patience *cluster.Patience) error {
	instead := "on each node, give --rdzv-backend c10d and --rdzv-endpoint HOST:PORT; or choose --engine " + engineNames(engineKind.isCluster)
	static := t.backend == "static"
	switch {
	case t.masterPort < 0 || t.masterPort > math.MaxUint16:
		return fmt.Errorf("--master-port must be from 1 to 65535, not %d", t.masterPort)
	case static && (t.nodeRank < 0 || t.nodeRank >= t.maxNodes):
		return fmt.Errorf("--node-rank must be from 0 to %d, since --nnodes is %d", t.maxNodes-1, t.maxNodes)
	case t.standalone:
		t.masterAddr, t.masterPort = "", 0
		return nil
	case !static && t.maxNodes == 1:
		return nil
	case !static && t.backend != "c10d":
		return hint.With(fmt.Errorf("the rendezvous backend %q is not supported", t.backend), "%s", instead)
	case static && t.minNodes < t.maxNodes:
		return hint.With(errors.New("nodes that have fixed ranks cannot come and go"), "%s", instead)
	}

	r := &launch.Rendezvous{Host: t.masterAddr, Port: cmp.Or(t.masterPort, masterPort), NodeRank: t.nodeRank}
	t.named = t.id != ""
	if !static {
		r.Port, r.NodeRank = c10dPort, -1
		t.id = cmp.Or(t.id, os.Getenv("SLURM_JOB_ID"))
	}
	if t.endpoint != "" {
		var err error
		if r.Host, r.Port, err = splitEndpoint(t.endpoint, r.Port); err != nil {
			return err
		}
	}
	if t.maxNodes == 1 {
		if t.endpoint != "" {
			t.masterAddr, t.masterPort = r.Host, r.Port
		}
		return nil
	} else if r.Host == "" || r.Port == 0 {
		return hint.With(fmt.Errorf("--nnodes %s needs a way to reach the other nodes", t.nnodes), "%s", instead)
	}
	t.rendezvous, t.masterPort = r, 0
	t.id = cmp.Or(t.id, "none") // as in torchrun

	for setting := range strings.FieldsFuncSeq(t.conf, func(r rune) bool { return r == ',' || r == ' ' }) {
		key, value, _ := strings.Cut(setting, "=")
		seconds, err := strconv.ParseUint(value, 10, 31)
		switch duration := max(time.Duration(seconds)*time.Second, time.Millisecond); {
		case key != "last_call_timeout" && key != "join_timeout" && key != "timeout": // the rest tune torchrun's store
		case err != nil:
			return fmt.Errorf("in --rdzv-conf, %s must be a number of seconds, not %q", key, value)
		case key == "last_call_timeout":
			r.LastCall = duration
		case !flags.Changed("timeout"):
			patience.Timeout = duration
		}
	}
	return nil
}

func splitEndpoint(endpoint string, defaultPort int) (host string, port int, err error) {
	endpoint = strings.TrimSpace(endpoint)
	if !strings.Contains(endpoint, ":") || strings.HasSuffix(endpoint, "]") {
		return strings.Trim(endpoint, "[]"), defaultPort, nil
	}
	host, digits, err := net.SplitHostPort(endpoint)
	number, badPort := strconv.ParseUint(digits, 10, 16)
	if err != nil || badPort != nil {
		return "", 0, fmt.Errorf("--rdzv-endpoint must be HOST:PORT, not %q", endpoint)
	}
	return host, int(number), nil
}
