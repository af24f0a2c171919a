package ray

import (
	"cmp"
	"context"
	"maps"
	"math"
	"net"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/lockstep/lockstep/cluster"
)

// headResource is the resource that Ray gives its head alone.
const headResource = "node:__internal_head__"

// A member is a live node. Its Boot is Ray's id for it.
type member struct{ cluster.Node }

type roster []member

func (r roster) named(name string) (member, bool) {
	return r.find(func(m member) bool { return m.Name == name })
}

func (r roster) withID(id string) (member, bool) {
	return r.find(func(m member) bool { return m.Boot == id })
}

func (r roster) find(match func(member) bool) (member, bool) {
	if i := slices.IndexFunc(r, match); i >= 0 {
		return r[i], true
	}
	return member{}, false
}

// A nodeState is what the state API knows of a node.
type nodeState struct {
	ID        string             `json:"node_id"`
	Address   string             `json:"node_ip"`
	Resources map[string]float64 `json:"resources_total"`
}

func (d *dashboard) nodesIn(ctx context.Context, state string) ([]nodeState, error) {
	var reply struct {
		Data struct{ Result struct{ Result []nodeState } }
	}
	err := d.call(ctx, http.MethodGet, "/api/v0/nodes?limit=10000&filter_keys=state&filter_predicates=%3D&filter_values="+state, nil, &reply)
	return reply.Data.Result.Result, err
}

// members lists the live nodes, the head first and the rest by name. It takes two requests:
// the state API lacks host names and usage, and the summary respells the names of resources.
func (d *dashboard) members(ctx context.Context) (roster, error) {
	var live []nodeState
	var summary struct {
		Data struct {
			Summary []struct {
				Raylet struct{ NodeID, NodeManagerHostname string }
			}
			Usage map[string]string `json:"nodeLogicalResources"`
		}
	}
	g, ctx := errgroup.WithContext(ctx)
	g.Go(func() (err error) {
		live, err = d.nodesIn(ctx, "ALIVE")
		return err
	})
	g.Go(func() error { return d.call(ctx, http.MethodGet, "/nodes?view=summary&nocache=1", nil, &summary) })
	if err := g.Wait(); err != nil {
		return nil, err
	}

	hosts := map[string]string{}
	for _, n := range summary.Data.Summary {
		hosts[n.Raylet.NodeID] = n.Raylet.NodeManagerHostname
	}
	var members roster
	namesakes := map[string]int{}
	isHere := locator()
	for _, n := range live {
		free := maps.Clone(n.Resources)
		for name, taken := range parseUsage(summary.Data.Usage[n.ID]) {
			if total, ok := free[name]; ok {
				free[name] = max(0, math.Round((total-taken)*1e4)/1e4) // Ray counts in 1/10,000.
			}
		}
		name := cmp.Or(hosts[n.ID], n.Address)
		namesakes[name]++
		members = append(members, member{Node: cluster.Node{
			Name:    name,
			Address: n.Address,
			Boot:    n.ID,
			Head:    n.Resources[headResource] > 0,
			Here:    isHere(hosts[n.ID], n.Address),
			Total:   fromRay(n.Resources),
			Free:    fromRay(free),
		}})
	}
	for i, m := range members {
		if namesakes[m.Name] > 1 {
			members[i].Name += "-" + m.Boot[:min(8, len(m.Boot))]
		}
	}
	slices.SortFunc(members, func(a, b member) int {
		switch {
		case a.Head == b.Head:
			return strings.Compare(a.Name, b.Name)
		case a.Head:
			return -1
		}
		return 1
	})
	return members, nil
}

// locator returns a test of whether a node is this machine. Every machine has the loopback
// address, so a node that goes by it must have this machine's name too.
func locator() func(host, address string) bool {
	hostname, _ := os.Hostname()
	own, _ := net.InterfaceAddrs()
	return func(host, address string) bool {
		ip := net.ParseIP(address)
		if ip == nil || ip.IsLoopback() {
			return host == hostname
		}
		return slices.ContainsFunc(own, func(a net.Addr) bool {
			subnet, ok := a.(*net.IPNet)
			return ok && subnet.IP.Equal(ip)
		})
	}
}

// usageLine matches "3.0/4.0 CPU", and "1.0/4.0 CPU (1.0 used of 2.0 reserved in placement groups)".
// Amounts of memory have a unit, and do not match.
var usageLine = regexp.MustCompile(strings.ReplaceAll(
	`(?m)^(#)/# (.+?)(?: \((#) used of (#) reserved in placement groups\))?$`,
	"#", `-?\d{1,18}(?:\.\d+)?(?:e-\d+)?`))

// parseUsage returns how much of each resource is taken on a node, which the dashboard tells
// only in words. What a placement group has reserved is taken, whether it is used or not.
func parseUsage(text string) map[string]float64 {
	number := func(s string) float64 {
		n, _ := strconv.ParseFloat(s, 64) // 0 for a part that is absent
		return n
	}
	taken := map[string]float64{}
	for _, m := range usageLine.FindAllStringSubmatch(text, -1) {
		taken[m[2]] = max(0, number(m[1])-number(m[3])+number(m[4]))
	}
	return taken
}

// fromRay converts Ray's resources, leaving out those that are its own business.
func fromRay(amounts map[string]float64) cluster.Resources {
	var r cluster.Resources
	for name, amount := range amounts {
		switch {
		case name == "CPU":
			r.CPUs = amount
		case name == "GPU":
			r.GPUs = amount
		case name == "memory", name == "object_store_memory", strings.HasPrefix(name, "node:"):
		case r.Custom == nil:
			r.Custom = map[string]float64{name: amount}
		default:
			r.Custom[name] = amount
		}
	}
	return r
}

// toRay lists the amounts that are not zero.
func toRay(r cluster.Resources) map[string]float64 {
	amounts := map[string]float64{"CPU": r.CPUs, "GPU": r.GPUs}
	maps.Copy(amounts, r.Custom)
	maps.DeleteFunc(amounts, func(_ string, amount float64) bool { return amount == 0 })
	return amounts
}
