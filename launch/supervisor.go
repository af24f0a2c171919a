package launch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/lockstep/lockstep/cluster"
	"github.com/lockstep/lockstep/internal/hint"
	"github.com/lockstep/lockstep/internal/label"
)

// A supervisor gets a job's nodes, makes attempts on them until the job is over, and releases them.
type supervisor struct {
	job       Job
	nodes     nodeSet
	console   *label.Console
	signals   <-chan os.Signal
	timeLimit *timeLimit

	summary      *Summary        // of the last attempt
	warnedBefore map[string]bool // the warnings that are printed only once in a job
}

func newSupervisor(job Job, nodes nodeSet, console *label.Console, signals <-chan os.Signal, requeuer cluster.Requeuer) *supervisor {
	return &supervisor{
		job:          job,
		nodes:        nodes,
		console:      console,
		signals:      signals,
		timeLimit:    &timeLimit{requeuer: requeuer, grace: job.Grace},
		warnedBefore: map[string]bool{},
	}
}

// run returns the summary of the last attempt, which is nil if no ranks have run.
func (s *supervisor) run(ctx context.Context) (*Summary, error) {
	err := runInterruptibly(ctx, s.signals, func(ctx context.Context) error {
		if err := s.timeLimit.setTimer(ctx); err != nil {
			return err
		}
		return s.nodes.acquire(ctx)
	})
	if err == nil {
		err = s.runAttempts(ctx)
	}
	err = errors.Join(err, s.nodes.release())
	if s.timeLimit.reached {
		s.console.Printf("queueing the job again")
		err = errors.Join(err, s.timeLimit.requeuer.Requeue(ctx))
	}
	return s.summary, err
}

// runAttempts starts the ranks again after each failure, for as long as the job allows restarts.
func (s *supervisor) runAttempts(ctx context.Context) error {
	job := s.job
	for number, restarts := 0, 0; ; number++ {
		err := s.runAttempt(ctx, number)
		failure, failed := errors.AsType[*Failure](err)
		if !failed || failure.noRestart || restarts == job.MaxRestarts && !job.elastic() {
			return err
		}

		var lost bool
		if runInterruptibly(ctx, s.signals, func(ctx context.Context) error {
			lost = s.nodes.prepareRestart(ctx)
			if failure.forMoreNodes {
				return s.nodes.grow(ctx)
			}
			return ctx.Err()
		}) != nil {
			return cmp.Or(context.Cause(ctx), err)
		}

		// A change in the number of nodes is not the job's fault, so it does not count as a restart.
		enoughNodes := !lost || job.elastic() && len(groupByNode(s.nodes.workers())) >= job.MinNodes
		if enoughNodes && (lost || failure.forMoreNodes) {
			s.console.Printf("%v%sgoing on with %s", err, hint.Break, countRanks(len(s.nodes.workers())))
			continue
		}
		if restarts++; restarts > job.MaxRestarts {
			return err
		}
		s.console.Printf("%v%srestart %d of %d", err, hint.Break, restarts, job.MaxRestarts)
		if !enoughNodes {
			if err := runInterruptibly(ctx, s.signals, s.nodes.reacquire); err != nil {
				return fmt.Errorf("cannot restart: %w", err)
			}
		}
	}
}

// runAttempt numbers the ranks, runs them all once, and returns when all have ended.
func (s *supervisor) runAttempt(ctx context.Context, number int) error {
	w := newWorld(s.job, number, groupByNode(s.nodes.workers()))
	w.masterAddr = cmp.Or(s.job.MasterAddr, w.ranks[0].worker.Node.Address)
	err := runInterruptibly(ctx, s.signals, func(ctx context.Context) (err error) {
		w.masterPort, err = s.nodes.reservePort(ctx, s.job.MasterPort)
		return err
	})
	if isNodeLoss(err) {
		return nodeFailure(err, nil)
	} else if err != nil {
		return err
	}

	a := &attempt{
		job:          s.job,
		world:        w,
		nodes:        s.nodes,
		console:      s.console,
		signals:      s.signals,
		timeLimit:    s.timeLimit,
		warnedBefore: s.warnedBefore,
	}
	s.summary, err = a.run(ctx)
	return err
}

func countRanks(n int) string {
	if n == 1 {
		return "1 rank"
	}
	return fmt.Sprint(n, " ranks")
}
