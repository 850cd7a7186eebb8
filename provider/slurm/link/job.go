package link

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/types"
	stats "k8s.io/kubelet/pkg/apis/stats/v1alpha1"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

// maxJobCalls bounds the calls that the agent answers for one job at once, besides its connections.
const maxJobCalls = 64

// Job is the agent's end of a link. Its methods are safe for concurrent use.
type Job struct {
	uid     types.UID
	session *session
	// inbound counts the connections of DialPod.
	inbound *semaphore.Weighted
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
	if err := call.awaitConnected(ctx); err != nil {
		return nil, err
	}
	return call, nil
}

// DialPod implements provider.ServiceDialer. A job that lacks the call dials its pod's loopback.
func (j *Job) DialPod(ctx context.Context, pod types.UID, port int32) (io.ReadWriteCloser, error) {
	if !j.inbound.TryAcquire(1) {
		return nil, ErrTooManyConnections
	}
	call, err := beginForPod(ctx, j, pod, callDialPod, dialRequest{Port: port})
	older := errors.Is(err, errors.ErrUnsupported)
	if older {
		call, err = beginForPod(ctx, j, pod, callDial, dialRequest{Port: port})
	}
	if err != nil {
		j.inbound.Release(1)
		return nil, err
	}
	context.AfterFunc(call.life, func() { j.inbound.Release(1) })
	switch err := call.awaitConnected(ctx); {
	case err != nil:
		return nil, err
	case older:
		return call, nil
	}
	return j.session.newConn(call), nil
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
	outbound := semaphore.NewWeighted(MaxConnections)
	others := semaphore.NewWeighted(maxJobCalls)
	// These may bring or take megabytes each, so they get none of the connections' room.
	few := func(handle handler) handler {
		return func(ctx context.Context, s *stream) error {
			if !others.TryAcquire(1) {
				return errors.New(tooManyCalls(maxJobCalls))
			}
			defer others.Release(1)
			return handle(ctx, s)
		}
	}
	j.session.serve(maxJobCalls+MaxConnections, map[string]handler{
		callDialExport: withRequest(maxExportRequestSize, func(ctx context.Context, s *stream, request *exportRequest) error {
			if !outbound.TryAcquire(1) {
				return ErrTooManyConnections
			}
			defer outbound.Release(1)
			conn, err := jobs.DialExport(ctx, j.uid, types.NamespacedName{Namespace: request.Namespace, Name: request.Name}, request.Port)
			if err != nil {
				return err
			}
			return j.session.carry(s, conn)
		}),
		callReport: few(withRequest(spool.MaxReportSize, func(_ context.Context, _ *stream, report *spool.Report) error {
			jobs.Reported(j.uid, report)
			return nil
		})),
		callRefresh: few(withRequest(maxRequestSize, func(ctx context.Context, s *stream, _ *emptyRequest) error {
			manifest, err := jobs.Refresh(ctx, j.uid)
			if err != nil {
				return err
			}
			return writeMessage(s, stamped(manifest), spool.MaxManifestSize)
		})),
	})
}
