package slurm

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
	"github.com/vkubelet/vkubelet/provider/slurm/job"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const (
	// earlyPolls is how many polls a period may have ahead of their time.
	earlyPolls = 3
	// earlyPollDelay lets a burst of pods share a poll, and Slurm notice that a job has exited.
	earlyPollDelay = 700 * time.Millisecond

	reasonControllerAway = "SlurmUnreachable"
)

func (p *slurmProvider) pollSoon() {
	select {
	case p.pollWanted <- struct{}{}:
	default:
	}
}

// runPoller reads the queue once at the start, to find the jobs of earlier agents, and then only while a pod needs it.
func (p *slurmProvider) runPoller(ctx context.Context) {
	period := p.settings.PollPeriod
	budget := rate.NewLimiter(rate.Every(period/earlyPolls), earlyPolls)
	p.pollSoon()
	for {
		due := time.After(period)
		select {
		case <-ctx.Done():
			return
		case <-due:
		case <-p.pollWanted:
			select {
			case <-ctx.Done():
				return
			case <-due:
			case <-time.After(max(earlyPollDelay, budget.Reserve().Delay())):
			}
		}
		if p.wantsPoll() {
			p.poll(ctx)
		}
	}
}

func (p *slurmProvider) wantsPoll() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, j := range p.jobs {
		if j.facts.wantsPolls(p.timing) {
			return true
		}
	}
	return p.pollDue || p.outage != nil
}

// poll reads the queue, and at once acts on what it shows.
func (p *slurmProvider) poll(ctx context.Context) {
	began := time.Now()
	queue, err := p.slurm.Queue(ctx)
	switch {
	case ctx.Err() != nil:
		return
	case err != nil:
		p.noteOutage(err)
		return
	}
	round := p.noteQueue(queue, began)
	past, err := p.carryOut(ctx, round)
	if ctx.Err() != nil {
		return
	}
	if err != nil {
		p.host.Log.Warn("a command of Slurm failed", "error", err)
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	// The requests so far are answered. A pod that needs more asks again in its step.
	select {
	case <-p.pollWanted:
	default:
	}
	for j := range round.forgotten {
		j.facts.notePast(past, j.dir)
	}
	for _, j := range p.jobs {
		if queue := &j.facts.queue; err == nil && !queue.cancelledAt.IsZero() {
			queue.cancelled = true
		}
		p.step(j)
	}
}

// pollRound is what all pods need of Slurm after one reading of the queue.
type pollRound struct {
	cancel, dequeue, signal []string
	// shorten has the IDs of jobs, by the time limit that they are to get.
	shorten map[time.Duration][]string
	// forgotten has the IDs of the jobs that have left the queue with no word on why.
	forgotten map[*podJob]string
}

func (p *slurmProvider) noteQueue(queue []batch.Job, began time.Time) pollRound {
	// The user's other jobs work in other folders.
	ours := map[types.UID][]batch.Job{}
	for _, queued := range queue {
		if dir := spool.JobDir(queued.WorkDir); p.dir.Job(dir.UID()) == dir {
			ours[dir.UID()] = append(ours[dir.UID()], queued)
		}
	}

	p.mu.Lock()
	defer p.mu.Unlock()
	p.pollDue = false
	if p.outage != nil {
		p.host.Log.Info("the controller of Slurm answers again")
		p.outage = nil
		p.host.Observer.NodeChanged()
	}
	for uid, jobs := range ours {
		for _, stray := range jobs {
			if p.jobs[uid] == nil && isLive(stray) && stray.State != batch.Completing {
				// List now shows it, and the agent stops it if the pod is gone.
				p.track(uid).facts.adopted = true
			}
		}
	}

	round := pollRound{shorten: map[time.Duration][]string{}, forgotten: map[*podJob]string{}}
	for uid, j := range p.jobs {
		f, m := &j.facts, p.moment()
		f.noteQueue(ours[uid], began, m.now)
		if own := f.ownJob(); own != nil && isLive(*own) {
			pod, ceiling := j.knownPod(), j.contents.timeLimit
			if pod != nil && p.settings.leavesTimeLimit(pod) && f.exceeds(ceiling) {
				round.shorten[ceiling] = append(round.shorten[ceiling], own.ID)
			} else {
				f.queue.limitAccepted = true
				j.contents.setTimeLimit(own.TimeLimit)
			}
		}
		if f.needsPast() {
			round.forgotten[j] = f.submission.jobID
		}
		orders := f.orders(m, j.stopIsWritten())
		round.cancel = append(round.cancel, orders.cancel...)
		round.dequeue = append(round.dequeue, orders.dequeue...)
		if orders.signal != "" {
			round.signal = append(round.signal, orders.signal)
		}
		f.noteOrders(orders, m.now)
		p.step(j)
	}
	return round
}

// carryOut returns what sacct knows of the forgotten jobs. A job whose cancellation
// fails is still listed by the next poll, and cancelled then.
func (p *slurmProvider) carryOut(ctx context.Context, round pollRound) (past []batch.Job, err error) {
	problems := []error{p.slurm.Cancel(ctx, round.cancel...), p.slurm.CancelPending(ctx, round.dequeue...)}
	for _, id := range round.signal {
		// The job also reads its Manifest by itself, so a signal is not worth a second wait.
		if err := p.slurm.SignalBatchStep(ctx, id, job.RereadSignal); err != nil {
			problems = append(problems, err)
			break
		}
	}
	for limit, ids := range round.shorten {
		// The next poll tries again.
		if err := p.slurm.Shorten(ctx, limit, ids...); err != nil {
			problems = append(problems, err)
			break
		}
	}
	if len(round.forgotten) > 0 {
		past, err = p.slurm.Past(ctx, slices.Sorted(maps.Values(round.forgotten))...)
	}
	return past, errors.Join(append(problems, err)...)
}

// noteOutage changes no pod's state, since a controller that is away says nothing of its jobs.
func (p *slurmProvider) noteOutage(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.outage == nil {
		p.host.Log.Warn("cannot read Slurm's queue; running jobs go on, and new pods wait", "error", err)
		p.outage = &provider.Problem{Reason: reasonControllerAway, Message: "Slurm's queue cannot be read: " + err.Error()}
		p.host.Observer.NodeChanged()
	}
	for _, j := range p.jobs {
		j.facts.queue.away = true
		p.step(j)
	}
}
