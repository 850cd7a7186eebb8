//go:build linux

package job

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"

	v1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

// revisionLead puts the batch step's Report ahead of any that the pod process had no time to copy to it.
const revisionLead = 1 << 32

// lastLine keeps the last whole line that is written to it.
type lastLine struct {
	whole, begun []byte
}

func (l *lastLine) Write(p []byte) (int, error) {
	for part := range bytes.Lines(p) {
		l.begun = append(l.begun, part...)
		if bytes.HasSuffix(part, []byte("\n")) {
			l.whole, l.begun = l.begun, l.whole[:0]
		}
	}
	return len(p), nil
}

// reportFailure makes the final Report in place of a pod process that never ran, or is dead.
func (b *batchStep) reportFailure(key []byte, err error) {
	b.log.Error("the pod cannot run", "error", err)
	why := asFailure(err)
	if why.Cause == spool.CauseBroken && b.terminated.Err() != nil {
		why = &failure{Cause: spool.CauseSignal}
	}
	last := new(spool.Report)
	if json.Unmarshal(b.lastReport.whole, last) != nil {
		last = firstReport(b.allocation)
	}
	reports := newReporter(b.allocation.Dir, afterFailure(*last, why), b.log)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	uplink := newUplink(b.allocation.Dir, key, new(net.Dialer).DialContext, b.log)
	go reports.save(ctx)
	go uplink.run(ctx, deadPod{}, reports)
	reports.awaitFinal(uplink)
}

// afterFailure turns the last Report into the final one.
func afterFailure(report spool.Report, why *failure) *spool.Report {
	if report.Final {
		return &report
	}
	report.Revision += revisionLead
	report.Final = true
	if report.Stopping == "" {
		report.Stopping = why.Cause
		report.Message = why.Message
	}
	status := &report.Status
	status.Phase = v1.PodFailed
	status.SandboxReady = false
	status.Settling = false
	for _, list := range [][]v1.ContainerStatus{status.InitContainers, status.Containers, status.EphemeralContainers} {
		for i := range list {
			endIfRunning(&list[i])
		}
	}
	return &report
}

func endIfRunning(container *v1.ContainerStatus) {
	if container.State.Running == nil {
		return
	}
	exit := provider.UnknownExit()
	exit.ContainerID = container.ContainerID
	exit.StartedAt = container.State.Running.StartedAt
	exit.FinishedAt = metav1.Now()
	container.State = v1.ContainerState{Terminated: exit}
	container.Ready = false
	container.Started = new(false)
}

// deadPod is the job's end of a link that only carries the final Report.
type deadPod struct{}

func (deadPod) SetManifest(*spool.Manifest) {}

func (deadPod) Logs(context.Context, provider.ContainerRef, provider.LogOptions, io.Writer) error {
	return provider.ErrNotRunning
}

func (deadPod) Exec(context.Context, provider.ContainerRef, []string, provider.Streams) error {
	return provider.ErrNotRunning
}

func (deadPod) Attach(context.Context, provider.ContainerRef, provider.Streams) error {
	return provider.ErrNotRunning
}

func (deadPod) Dial(context.Context, types.UID, int32) (io.ReadWriteCloser, error) {
	return nil, provider.ErrNotRunning
}

func (deadPod) DialPod(context.Context, types.UID, int32) (io.ReadWriteCloser, error) {
	return nil, provider.ErrNotRunning
}

func (deadPod) Stats(context.Context) (*stats.Summary, error) { return &stats.Summary{}, nil }
