package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

// maxJobCalls bounds the calls that the agent answers for one job at once.
const maxJobCalls = 64

// Job is the agent's end of a link. Its methods are safe for concurrent use.
type Job struct {
	uid     types.UID
	session *session
}

// UID is that of the job's pod.
func (j *Job) UID() types.UID { return j.uid }

// Done is closed when the link has ended.
func (j *Job) Done() <-chan struct{} { return j.session.life.Done() }

// Close ends the link once its streams have finished, or after a few seconds. It does not block.
func (j *Job) Close() { go j.session.shutDown() }

// Send returns once the job has the Manifest.
func (j *Job) Send(ctx context.Context, manifest *spool.Manifest) error {
	return tell(ctx, j.session, callManifest, stamped(manifest), spool.MaxManifestSize)
}

func stamped(manifest *spool.Manifest) *spool.Manifest {
	sent := *manifest
	sent.SentAt = time.Now()
	return &sent
}

// Logs implements provider.LogReader.
func (j *Job) Logs(ctx context.Context, container provider.ContainerRef, opts provider.LogOptions, w io.Writer) error {
	call, err := beginForPod(ctx, j, container.Pod, callLogs, logsRequest{Container: container.Name, Options: opts})
	if err != nil {
		return err
	}
	return call.relay(ctx, provider.Streams{Stdout: w})
}

// Exec implements provider.Executor.
func (j *Job) Exec(ctx context.Context, container provider.ContainerRef, command []string, streams provider.Streams) error {
	return j.command(ctx, callExec, container, command, streams)
}

// Attach implements provider.Attacher.
func (j *Job) Attach(ctx context.Context, container provider.ContainerRef, streams provider.Streams) error {
	return j.command(ctx, callAttach, container, nil, streams)
}

func (j *Job) command(ctx context.Context, name string, container provider.ContainerRef, command []string, streams provider.Streams) error {
	request := commandRequest{
		Container: container.Name,
		Stdin:     streams.Stdin != nil,
		Stdout:    streams.Stdout != nil,
		Stderr:    streams.Stderr != nil,
		TTY:       streams.TTY,
	}
	for _, word := range command {
		request.Command = append(request.Command, []byte(word))
	}
	call, err := beginForPod(ctx, j, container.Pod, name, request)
	if err != nil {
		return err
	}
	return call.relay(ctx, streams)
}

// Dial implements provider.Dialer. The connection can be half closed.
func (j *Job) Dial(ctx context.Context, pod types.UID, port int32) (io.ReadWriteCloser, error) {
	call, err := beginForPod(ctx, j, pod, callDial, dialRequest{Port: port})
	if err != nil {
		return nil, err
	}
	select {
	case <-call.connected:
	case <-call.life.Done():
	case <-ctx.Done():
		return nil, errors.Join(ctx.Err(), call.Close())
	}
	if !isClosed(call.connected) {
		return nil, cmp.Or(call.outcome, ErrBroken)
	}
	return call, nil
}

// Stats implements provider.StatsReader. The summary has at most the job's pod, and no node.
func (j *Job) Stats(ctx context.Context) (*stats.Summary, error) {
	reply, err := ask[stats.Summary](ctx, j.session, callStats, maxStatsSize)
	if err != nil {
		return nil, err
	}
	summary := &stats.Summary{}
	if i := slices.IndexFunc(reply.Pods, func(pod stats.PodStats) bool { return pod.PodRef.UID == string(j.uid) }); i >= 0 {
		summary.Pods = reply.Pods[i : i+1]
	}
	return summary, nil
}

func beginForPod[T any](ctx context.Context, j *Job, pod types.UID, name string, request T) (*stream, error) {
	if pod != j.uid {
		return nil, fmt.Errorf("pod %s: %w", pod, provider.ErrNotFound)
	}
	return begin(ctx, j.session, name, request, maxRequestSize)
}

// serve answers the job's calls until the link ends.
func (j *Job) serve(jobs Jobs) {
	j.session.serve(maxJobCalls, map[string]handler{
		callReport: withRequest(spool.MaxReportSize, func(_ context.Context, _ *stream, report *spool.Report) error {
			jobs.Reported(j.uid, report)
			return nil
		}),
		callRefresh: withRequest(maxRequestSize, func(ctx context.Context, s *stream, _ *emptyRequest) error {
			manifest, err := jobs.Refresh(ctx, j.uid)
			if err != nil {
				return err
			}
			return writeMessage(s, stamped(manifest), spool.MaxManifestSize)
		}),
	})
}
