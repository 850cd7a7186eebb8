// Package probe runs a container's probes and lifecycle hooks as the kubelet does.
package probe

import (
	"context"
	"errors"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"
)

// Kind is one of a container's three probes, spelt as in events.
type Kind string

// The kinds of probe.
const (
	Startup   Kind = "Startup"
	Readiness Kind = "Readiness"
	Liveness  Kind = "Liveness"
)

// Of returns the container's probe of this kind, or nil.
func (k Kind) Of(container *v1.Container) *v1.Probe {
	switch k {
	case Startup:
		return container.StartupProbe
	case Readiness:
		return container.ReadinessProbe
	default:
		return container.LivenessProbe
	}
}

// firstEarlyGap starts the doubling series of tries ahead of the period.
const firstEarlyGap = 50 * time.Millisecond

// Watch describes one probe of one run of a container.
type Watch struct {
	Kind   Kind
	Target Target
	// StartedAt has a monotonic reading, so that a step of the wall clock moves no try.
	StartedAt time.Time
	// Passing is the result so far.
	Passing bool
	// Report is called for each failure, each warning and each new result, never concurrently.
	Report func(Report)
	// Tried, unless nil, is called for each try that counts. An early one that fails does not.
	Tried func(Result, time.Duration)
}

// Result is how a try ended.
type Result uint8

// Unknown is for a try that the node could not carry out.
const (
	Successful Result = iota
	Failed
	Unknown
)

func resultOf(err error) Result {
	if err == nil {
		return Successful
	}
	if _, unknown := errors.AsType[*unknownError](err); unknown {
		return Unknown
	}
	return Failed
}

// Report is the outcome of one try.
type Report struct {
	// Problem continues the sentence "Liveness probe ..."; empty after a success.
	Problem string
	// Warning goes with a success that may not be what the pod's author meant.
	Warning string
	// Decided says that a threshold was reached, and Passing which.
	Decided, Passing bool
}

// Start probes until ctx ends or the result is final. Between tries it holds a
// timer and no goroutine.
//
// Failures count from the initial delay on, or from the first period if there is
// none: no server is up in the instant of its start. Until then, and until the
// first period is over, startup and readiness probes are also tried early, and
// only a success counts. That is what makes a pod Ready without a period's wait.
func (w Watch) Start(ctx context.Context) {
	spec := w.Kind.Of(w.Target.Container)
	p := &prober{Watch: w, spec: spec, period: time.Duration(max(spec.PeriodSeconds, 1)) * time.Second}
	first := w.StartedAt.Add(time.Duration(spec.InitialDelaySeconds) * time.Second)
	p.countAt = first
	if spec.InitialDelaySeconds == 0 {
		p.countAt = first.Add(p.period)
	}
	if w.Passing {
		first = p.countAt
	} else {
		p.earlyGap = firstEarlyGap
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	p.timer = time.AfterFunc(time.Until(first), func() { p.try(ctx) })
	context.AfterFunc(ctx, func() { p.timer.Stop() })
}

type prober struct {
	Watch
	spec   *v1.Probe
	period time.Duration

	mu    sync.Mutex
	timer *time.Timer
	// countAt is the time of the next try whose failure counts.
	countAt time.Time
	// earlyGap is zero once early tries are over.
	earlyGap            time.Duration
	successes, failures int32
}

func (p *prober) try(ctx context.Context) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if ctx.Err() != nil {
		return
	}
	began := time.Now()
	err := p.Target.probe(ctx, p.spec)
	if ctx.Err() != nil {
		return
	}
	warning, warned := errors.AsType[*redirectWarning](err)
	if warned {
		err = nil
	}
	if err == nil {
		p.earlyGap = 0
	}
	if err == nil || !began.Before(p.countAt) {
		p.countAt = began.Add(p.period)
		if p.Tried != nil {
			p.Tried(resultOf(err), time.Since(began))
		}
		report := p.count(err)
		if warned {
			report.Warning = warning.Error()
		}
		if report != (Report{}) {
			p.Report(report)
		}
		if report.Decided && p.Kind != Readiness {
			return
		}
	}
	wait := time.Until(p.countAt)
	if p.earlyGap > 0 && p.earlyGap < p.period {
		wait = min(wait, p.earlyGap)
		p.earlyGap *= 2
	}
	p.timer.Reset(wait)
}

func (p *prober) count(err error) Report {
	var report Report
	if unknown, ok := errors.AsType[*unknownError](err); ok {
		// The fault is not the container's, so it counts neither way.
		return Report{Problem: "errored and resulted in unknown state: " + unknown.Error()}
	}
	if err == nil {
		p.successes++
		p.failures = 0
		report.Decided = !p.Passing && p.successes >= p.spec.SuccessThreshold
	} else {
		p.successes = 0
		p.failures++
		report.Problem = "failed: " + err.Error()
		report.Decided = (p.Passing || p.Kind == Startup) && p.failures >= p.spec.FailureThreshold
	}
	if report.Decided {
		p.Passing = err == nil
		report.Passing = p.Passing
	}
	return report
}
