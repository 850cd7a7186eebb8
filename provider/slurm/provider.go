package slurm

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
	"github.com/vkubelet/vkubelet/provider/slurm/images"
	"github.com/vkubelet/vkubelet/provider/slurm/link"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const (
	// drainTimeout is how long the tasks in flight may go on when the agent stops.
	drainTimeout       = 1500 * time.Millisecond
	firstAnswerTimeout = 3 * time.Second
)

// slurmProvider is the agent's side.
//
// Whatever is learned of a pod, from the agent, the link, the folder or Slurm, is noted in its facts
// (state.go), and then the pod takes a step (step.go). A step asks pure functions of those facts what is to
// be done (plan.go) and shown (status.go), and leaves all that may block to tasks, which end in another step.
// One poller (poll.go) reads the queue, and cancels jobs. Nothing is kept in the state directory, which
// standbys do not share.
type slurmProvider struct {
	settings *Settings
	host     provider.Host
	timing   timing
	dir      spool.Dir
	slurm    *batch.Client
	capacity *capacity
	images   *images.Cache
	listener *link.Listener
	usage    nodeUsage
	logReads folderReads

	// life is the context of the tasks. It lasts from Open until they have drained.
	life    context.Context
	endLife context.CancelFunc
	// folderSlots bounds the threads that a hanging shared folder can hold, and submitSlots the calls of sbatch.
	folderSlots, submitSlots *semaphore.Weighted
	submitRate               *rate.Limiter
	// binaryMu orders the installing and the pruning of this program's copies.
	binaryMu sync.Mutex
	// pollWanted asks for a poll ahead of its time.
	pollWanted chan struct{}

	// mu guards the rest, and every podJob. It is never held for a call that may block.
	mu   sync.Mutex
	jobs map[types.UID]*podJob
	// closing says that only tasks which clear files may still begin. busy counts what the drain waits for.
	closing bool
	busy    int
	// pollDue asks for a poll whether or not a pod needs one.
	pollDue bool
	// outage says why the last poll failed.
	outage *provider.Problem
}

// Open implements provider.Settings. It needs the shared folder, but not Slurm's controller.
func (s *Settings) Open(ctx context.Context, host provider.Host) (provider.Provider, error) {
	p := &slurmProvider{
		settings: s, host: host, timing: newTiming(s.PollPeriod),
		slurm:       batch.NewClient(s.path, s.environ),
		folderSlots: semaphore.NewWeighted(maxFolderCalls),
		submitSlots: semaphore.NewWeighted(maxSubmissions),
		submitRate:  rate.NewLimiter(submissionsPerSecond, submissionBurst),
		pollWanted:  make(chan struct{}, 1),
		pollDue:     true,
		jobs:        map[types.UID]*podJob{},
	}
	p.life, p.endLife = context.WithCancel(context.WithoutCancel(ctx))
	p.capacity = newCapacity(p.slurm, s, host.Observer)

	// A call to a hanging folder cannot be interrupted, so it is left behind.
	opened := make(chan error, 1)
	go func() { opened <- p.openFolder() }()
	var err error
	select {
	case err = <-opened:
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	if err != nil {
		p.endLife()
		return nil, fmt.Errorf("open VKUBELET_SLURM_SHARED_DIR: %w", err)
	}
	if err := p.listen(); err != nil {
		p.endLife()
		return nil, err
	}
	return p, nil
}

func (p *slurmProvider) Run(ctx context.Context) error {
	defer p.endLife()
	p.mu.Lock()
	p.busy++
	p.mu.Unlock()
	go func() {
		p.keepHouse(ctx)
		p.mu.Lock()
		defer p.mu.Unlock()
		p.noteIdle()
	}()
	var running sync.WaitGroup
	running.Go(func() { p.capacity.run(ctx) })
	running.Go(func() { p.runPoller(ctx) })
	if err := p.listener.Serve(ctx, linkedJobs{p}); err != nil && ctx.Err() == nil {
		return fmt.Errorf("listen for jobs: %w", err)
	}
	p.drain()
	running.Wait()
	return nil
}

// drain lets an sbatch or a removal that has begun come to its end, which spares the next agent a search.
func (p *slurmProvider) drain() {
	p.mu.Lock()
	p.closing = true
	for _, j := range p.jobs {
		j.endPreparing()
	}
	if p.busy == 0 {
		p.endLife()
	}
	p.mu.Unlock()
	select {
	case <-p.life.Done():
	case <-time.After(drainTimeout):
	}
}

func (p *slurmProvider) Node(ctx context.Context) (provider.NodeInfo, error) {
	// Slurm's first answer spares a new Node a moment with no capacity.
	ctx, cancel := context.WithTimeout(ctx, firstAnswerTimeout)
	defer cancel()
	_, _ = p.capacity.partitions(ctx)
	info := p.capacity.info()
	info.Images = p.images.List()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.outage != nil {
		info.Unreachable = p.outage
	}
	return info, nil
}

func (p *slurmProvider) Check(pod *v1.Pod) error { return p.settings.CheckPod(pod) }

func (p *slurmProvider) List(context.Context) ([]types.UID, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var uids []types.UID
	for uid, j := range p.jobs {
		if !j.facts.removed {
			uids = append(uids, uid)
		}
	}
	return uids, nil
}

func (p *slurmProvider) Sync(_ context.Context, pod *v1.Pod, in provider.Inputs) (provider.Status, error) {
	filesVersion := in.FilesVersion()
	exports := exportsFor(p.host.Exports, pod.Namespace)
	p.mu.Lock()
	defer p.mu.Unlock()
	j := p.notePod(pod)
	if j.facts.outcome == nil {
		j.contents.want(pod, in, filesVersion)
		j.contents.setExports(exports)
	}
	p.update(j)
	if rejection := j.facts.rejection(); rejection != nil {
		return provider.Status{}, rejection
	}
	return j.status.Clone(), nil
}

func (p *slurmProvider) Stop(_ context.Context, pod *v1.Pod, by time.Time) (provider.Status, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if stage := provider.SubmissionOf(pod).Stage; p.jobs[pod.UID] == nil && !hasRun(pod) && (stage == "" || stage == provider.NotSubmitted) {
		return provider.Status{Phase: v1.PodFailed, OffHost: true}, nil
	}
	j := p.notePod(pod)
	f := &j.facts
	if !f.stopping() && f.adopted && f.state() == statePreparing && pod.Name == "" {
		// An orphan's journal went with its pod.
		f.noteUncertain(time.Now())
	}
	f.stopBy = earliest(f.stopBy, by)
	j.endPreparing()
	j.contents.setStopBy(by)
	p.update(j)
	return j.status.Clone(), nil
}

// Remove leaves the files, and a job that is still in the queue, to the background. If the
// agent stops first, the next one finds either as an orphan.
func (p *slurmProvider) Remove(_ context.Context, uid types.UID) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if j := p.jobs[uid]; j != nil {
		j.facts.removed = true
		j.endPreparing()
		p.update(j)
	}
	return nil
}

// notePod returns the pod's podJob. The first call for a pod reads from its status what earlier agents have done.
func (p *slurmProvider) notePod(pod *v1.Pod) *podJob {
	j := p.track(pod.UID)
	f := &j.facts
	if f.pod == nil {
		entry := provider.SubmissionOf(pod)
		f.noteJournal(entry, time.Now())
		f.hasRun = hasRun(pod)
		f.adopted = f.adopted || entry.Stage != ""
		j.announced = f.hasRun
	}
	f.pod = pod
	return j
}

func hasRun(pod *v1.Pod) bool {
	return slices.ContainsFunc(pod.Status.InitContainerStatuses, hasStarted) || slices.ContainsFunc(pod.Status.ContainerStatuses, hasStarted)
}

// earliest takes a zero time for never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// podView is what the streams need of a pod. Nothing that it points to may be modified.
type podView struct {
	pod *v1.Pod
	dir spool.JobDir
	// link is nil while the job is not connected.
	link   *link.Job
	status provider.Status
	// ended says that the job is over, or writes no more logs.
	ended bool
}

func (p *slurmProvider) view(uid types.UID) (podView, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.jobs[uid].view()
}

func (p *slurmProvider) views() []podView {
	p.mu.Lock()
	defer p.mu.Unlock()
	var views []podView
	for _, j := range p.jobs {
		if view, ok := j.view(); ok {
			views = append(views, view)
		}
	}
	return views
}

func (j *podJob) view() (podView, bool) {
	if j == nil || j.facts.removed || j.knownPod() == nil {
		return podView{}, false
	}
	return podView{pod: j.knownPod(), dir: j.dir, link: j.link, status: j.status, ended: j.facts.outcome != nil || j.facts.final()}, true
}
