package ray

import (
	"context"
	"net/http"
	"regexp"
	"slices"

	"github.com/lockstep/lockstep/cluster"
)

// Traits says that a placement group makes good the bundles that it has lost.
func (*Engine) Traits() cluster.Traits { return cluster.Traits{Refills: true} }

// Outlook tells of an autoscaler, and of dead nodes that had GPUs.
func (e *Engine) Outlook(ctx context.Context) (cluster.Outlook, error) {
	d, err := connect(ctx, e.Address, e.Token)
	if err != nil {
		return cluster.Outlook{}, err
	}
	return d.outlook(ctx)
}

var ownType = regexp.MustCompile(`^node_?[[:xdigit:]]{32,}$`)

// outlook knows an autoscaler by the types that it gives nodes, since the dashboard does not show
// its settings. The first autoscaler has them only in its status, where a plain cluster's nodes
// each have a type of their own, node_ID.
func (d *dashboard) outlook(ctx context.Context) (outlook cluster.Outlook, err error) {
	var nodes struct {
		Data struct {
			Summary []struct {
				Raylet struct{ NodeTypeName string }
			}
		}
	}
	if err := d.call(ctx, http.MethodGet, "/nodes?view=summary&nocache=1", nil, &nodes); err != nil {
		return outlook, err
	}
	for _, n := range nodes.Data.Summary {
		outlook.Autoscales = outlook.Autoscales || n.Raylet.NodeTypeName != ""
	}
	dead, err := d.nodesIn(ctx, "DEAD")
	if err != nil {
		return outlook, err
	}
	outlook.AbsentGPUs = slices.ContainsFunc(dead, func(n nodeState) bool { return n.Resources["GPU"] > 0 })
	var status struct {
		Data struct {
			ClusterStatus struct {
				AutoscalerReport struct{ ActiveNodes map[string]float64 }
			}
		}
	}
	_ = d.call(ctx, http.MethodGet, "/api/cluster_status", nil, &status) // which the second may lack
	for kind := range status.Data.ClusterStatus.AutoscalerReport.ActiveNodes {
		outlook.Autoscales = outlook.Autoscales || !ownType.MatchString(kind)
	}
	return outlook, nil
}
