package supervisor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/probe"
)

// probeTarget is what a container's probes and hooks act on.
func (w *podWorker) probeTarget(ctr PodContainer, r *containerRun) probe.Target {
	container := w.container(ctr, r)
	target := probe.Target{
		Container: ctr.Container,
		Exec: func(ctx context.Context, command []string, output io.Writer) error {
			return w.runtime.Exec(ctx, container, command, provider.Streams{Stdout: output, Stderr: output})
		},
	}
	if sandbox := w.checkpoint.Sandbox; len(sandbox.IPs) > 0 {
		target.IP = sandbox.IPs[0]
		if sandbox.OnHost && len(w.supervisor.nodeIPs()) == 0 {
			target.IP = localOrLoopback(target.IP)
		}
	}
	return target
}

// localOrLoopback is for an address that the node had when it was last online, and may have lost since.
func localOrLoopback(ip string) string {
	socket, err := net.ListenPacket("udp", net.JoinHostPort(ip, "0"))
	if err == nil {
		_ = socket.Close() // nothing was sent
	}
	switch {
	case !errors.Is(err, syscall.EADDRNOTAVAIL):
		return ip
	case strings.Contains(ip, ":"):
		return "::1"
	default:
		return "127.0.0.1"
	}
}

// A hook's output may hold secrets, so events say no more than that it failed.

func (w *podWorker) postStart(ctr PodContainer) opFunc {
	current := w.checkpoint.current(ctr.Name)
	target := w.probeTarget(ctr, current)
	return func(ctx context.Context) (func(), error) {
		err := target.RunHook(ctx, ctr.postStart())
		return func() {
			if err == nil {
				current.PostStartDone = true
				return
			}
			current.Fault = faultPostStart
			w.log.Warn("postStart hook failed", "container", ctr.Name, "error", err)
			w.warning(ctr.Name, "FailedPostStartHook", "PostStartHook failed")
		}, ctx.Err()
	}
}

func (w *podWorker) preStop(ctr PodContainer) opFunc {
	current := w.checkpoint.current(ctr.Name)
	target := w.probeTarget(ctr, current)
	return func(ctx context.Context) (func(), error) {
		err := target.RunHook(ctx, ctr.preStop())
		return func() {
			current.Stopping.PreStopDone = true
			if err != nil {
				w.log.Warn("preStop hook failed", "container", ctr.Name, "error", err)
				w.warning(ctr.Name, "FailedPreStopHook", "PreStopHook failed")
			}
		}, ctx.Err()
	}
}

// runProbes makes the wanted probes the only ones that run.
func (w *podWorker) runProbes(wanted []probeKey) {
	keep := sets.New(wanted...)
	for key, stop := range w.probes {
		if !keep.Has(key) {
			stop()
			delete(w.probes, key)
		}
	}
	for _, key := range wanted {
		if w.probes[key] == nil {
			w.probes[key] = w.startProbe(key)
		}
	}
}

func (w *podWorker) startProbe(key probeKey) context.CancelFunc {
	ctr, _ := findContainer(w.checkpoint.Pod, key.container)
	current := w.checkpoint.current(key.container)
	ctx, stop := context.WithCancel(w.supervisor.lifetime)
	probe.Watch{
		Kind:      key.kind,
		Target:    w.probeTarget(ctr, current),
		StartedAt: time.Now().Add(-w.checkpoint.age(current)),
		Passing:   key.kind == probe.Liveness || key.kind == probe.Readiness && current.Ready,
		Tried:     w.metrics.probeCounter(w.checkpoint.Pod, key),
		Report: func(report probe.Report) {
			w.mu.Lock()
			defer w.mu.Unlock()
			if ctx.Err() == nil {
				w.recordProbe(key, current, report)
			}
		},
	}.Start(ctx)
	return stop
}

func (w *podWorker) recordProbe(key probeKey, r *containerRun, report probe.Report) {
	if report.Problem != "" {
		w.warning(key.container, "Unhealthy", fmt.Sprintf("%s probe %s", key.kind, strings.TrimSpace(report.Problem)))
	}
	if report.Warning != "" {
		w.warning(key.container, "ProbeWarning", fmt.Sprintf("%s probe warning: %s", key.kind, strings.TrimSpace(report.Warning)))
	}
	switch {
	case !report.Decided:
		return
	case key.kind == probe.Readiness:
		r.Ready = report.Passing
	case report.Passing:
		r.StartupPassed = true
	case key.kind == probe.Startup:
		r.Fault = faultStartup
	default:
		r.Fault = faultLiveness
	}
	w.mustSave = true
	w.requestStep()
}
