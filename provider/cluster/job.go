package cluster

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/vkubelet/vkubelet/provider"
)

// deadlineSlack is how long past its grace period a pod has to end by its deadline, before it is deleted.
const deadlineSlack = 10 * time.Second

// task is a pod to bring in line, or else a mirror that may have no user.
type task struct {
	pod    types.UID
	object objectKey
}

// inputError is a fault of the home cluster's.
type inputError struct{ error }

// errNotYet asks for another try, and is no news for the pod's author.
var errNotYet = errors.New("the remote namespace is being set up")

func (c *cluster) work(ctx context.Context) {
	for {
		t, quit := c.queue.Get()
		if quit {
			return
		}
		// A new session queues all again.
		if s, away := c.connected(); away == nil && ctx.Err() == nil {
			if err := c.perform(ctx, s, t); err != nil {
				c.host.Log.Debug("Work in the remote cluster failed; retrying", "uid", t.pod, "object", t.object.name, "err", err)
				c.queue.AddRateLimited(t)
			} else {
				c.queue.Forget(t)
			}
		}
		c.queue.Done(t)
	}
}

// job is one look at one pod, with a copy of its record.
type job struct {
	*cluster
	record
	live *record
	s    *session
}

func (c *cluster) perform(ctx context.Context, s *session, t task) error {
	ctx, cancel := s.bind(ctx, jobTimeout)
	defer cancel()
	if t.pod == "" {
		return c.release(ctx, s, t.object)
	}
	c.mu.Lock()
	r := c.pods[t.pod]
	c.mu.Unlock()
	if r == nil {
		return nil
	}
	done, err := r.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer done()

	c.mu.Lock()
	j := &job{cluster: c, record: *r, live: r, s: s}
	r.stale, j.resizeError = false, ""
	c.mu.Unlock()
	err = j.run(ctx)
	namespace, _ := j.place(c.owner)
	err = c.regrant(ctx, s, namespace, err)
	if current, _ := c.connected(); current != s || s.ctx.Err() != nil {
		return err
	}
	return j.conclude(err)
}

// conclude tells the agent of the job's outcome, and returns an error that is worth another try.
func (j *job) conclude(err error) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	r := j.live
	r.stale, r.volumesVersion = r.stale || j.stale, j.volumesVersion
	if errors.Is(err, errNotYet) {
		return err
	}
	var held *provider.Problem
	rejection, rejected := errors.AsType[*provider.Rejection](err)
	if err != nil && !rejected && !r.ended() {
		held = &provider.Problem{Reason: reasonRemoteError, Message: err.Error()}
		if _, atHome := errors.AsType[inputError](err); atHome {
			held.Reason = reasonConfigError
		}
	}
	news := ptr.Deref(held, provider.Problem{}) != ptr.Deref(r.held, provider.Problem{})
	if news && held != nil {
		j.host.Observer.Event(provider.Event{Pod: r.home, Warning: true, Reason: held.Reason, Message: held.Message})
	}
	if news || rejected || r.resizeError != j.resizeError {
		r.held, r.rejection, r.resizeError = held, rejection, j.resizeError
		j.host.Observer.PodChanged(r.home.UID)
	}
	if rejected {
		return nil
	}
	return err
}

func (j *job) run(ctx context.Context) error {
	if j.ended() || j.rejection != nil && !j.stopping {
		return nil
	}
	if err := j.locate(ctx); err != nil || j.ended() {
		return err
	}
	switch {
	case j.stopping:
		return j.stop(ctx)
	case j.inputs == nil:
		return nil
	case j.remote == nil:
		if err := j.create(ctx); err != nil {
			return err
		}
	}
	if j.remote.DeletionTimestamp != nil {
		return nil
	}
	var err error
	if j.stale {
		err = j.mirrorAll(ctx)
	}
	if err == nil && isGated(j.remote) {
		err = j.handOver(ctx)
	}
	if j.gone {
		return err
	}
	if hostsDue(j.remote) {
		err = errors.Join(err, j.settleHosts(ctx))
	}
	return errors.Join(err, j.refreshVolumes(ctx), j.update(ctx))
}

// locate asks the server about a pod that should exist and that the watch does not show.
func (j *job) locate(ctx context.Context) error {
	namespace, name := j.place(j.owner)
	if name == "" {
		if j.stopping {
			j.learn(nil)
		}
		return nil
	}
	if j.neverPlaced() || j.remote != nil && j.s.shows(namespace, name) {
		return nil
	}
	remote, err := j.getPod(ctx, namespace, name)
	if err == nil {
		j.learn(remote)
	}
	return err
}

// learn takes in the server's answer, where nil means that the pod is gone. The watch's word counts for more.
func (j *job) learn(remote *v1.Pod) {
	j.mu.Lock()
	defer j.mu.Unlock()
	switch {
	case remote == nil && !j.s.shows(j.live.place(j.owner)): // else the watch is about to bring its last state
		j.live.gone = true
		j.host.Observer.PodChanged(j.home.UID)
	case remote != nil && (j.live.remote == nil || j.live.remote.UID != remote.UID):
		j.sawPod(remote, false)
	}
	j.sighting = j.live.sighting
	j.gone = j.gone || remote == nil
}

func (j *job) create(ctx context.Context) error {
	// An earlier agent, with other settings, may have admitted the pod.
	admitted := *j.home
	admitted.Spec.EphemeralContainers = nil
	if err := j.Check(&admitted); err != nil {
		return err
	}
	if err := j.ensureSpace(ctx, j.s, j.home.Namespace); err != nil {
		return err
	}
	if err := j.mirrorAll(ctx); err != nil {
		return err
	}
	wanted, err := j.owner.remotePod(ctx, j.home, j.inputs, j.nodeSelector())
	if err != nil {
		return inputError{err}
	}
	j.avoidUnlabelledPods(wanted)
	if j.volumesVersion != "" {
		wanted.Annotations[refreshKey] = j.volumesVersion
	}
	remote, err := j.client.CoreV1().Pods(wanted.Namespace).Create(ctx, wanted, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		if remote, err = j.getPod(ctx, wanted.Namespace, wanted.Name); err == nil && remote == nil {
			return notOurs("pod", wanted.Namespace+"/"+wanted.Name)
		}
	}
	switch {
	case apierrors.IsInvalid(err), apierrors.IsRequestEntityTooLargeError(err),
		apierrors.IsForbidden(err) && strings.Contains(err.Error(), "violates PodSecurity"):
		return &provider.Rejection{Reason: reasonRejected, Message: "the remote cluster refused the pod: " + err.Error()}
	case err != nil:
		return fmt.Errorf("cannot create the remote pod: %w", err)
	}
	if j.learn(remote); j.gone {
		return errNotYet
	}
	return nil
}

// handOver lets the remote pod run, if it is the one that the home pod has on record.
func (j *job) handOver(ctx context.Context) error {
	if err := checkNothingDropped(j.home, j.remote); err != nil {
		return err
	}
	mine := provider.Submission{Stage: provider.Submitted, Detail: fmt.Sprintf("%s/%s (%s)", j.remote.Namespace, j.remote.Name, j.remote.UID)}
	recorded, err := j.host.Journal.Swap(ctx, j.home, provider.Submission{}, mine)
	j.mu.Lock()
	stopping := j.live.stopping
	j.mu.Unlock()
	switch {
	case stopping, errors.Is(err, provider.ErrPodGone):
		return nil
	case err != nil:
		return inputError{err}
	case recorded != mine:
		j.gone = true
		return j.deletePod(ctx, j.remote, nil)
	}
	patch := fmt.Appendf(nil, `{"metadata":{"uid":%q},"spec":{"schedulingGates":[{"name":%q,"$patch":"delete"}]}}`, j.remote.UID, handOverGate)
	if _, err := j.client.CoreV1().Pods(j.remote.Namespace).Patch(ctx, j.remote.Name, types.StrategicMergePatchType, patch, metav1.PatchOptions{}); err != nil {
		return fmt.Errorf("cannot release the remote pod: %w", err)
	}
	return nil
}

func (j *job) stop(ctx context.Context) error {
	if j.remote == nil {
		j.learn(nil)
		return nil
	}
	if j.stopSent.Equal(j.stopBy) {
		return nil
	}
	// A pod that stays at home keeps its logs, so it is ended without being deleted.
	patience := time.Until(j.stopBy) + deadlineSlack
	if j.home.DeletionTimestamp == nil && j.home.Spec.ActiveDeadlineSeconds != nil && j.remote.Status.StartTime != nil && patience > 0 {
		j.queue.AddAfter(task{pod: j.home.UID}, patience)
		return j.patch(ctx, &v1.Pod{}, &v1.Pod{Spec: v1.PodSpec{ActiveDeadlineSeconds: new(int64(1))}})
	}
	// With no grace at all, the remote pod would vanish while it still runs.
	grace := max(1, int64(math.Ceil(time.Until(j.stopBy).Seconds())))
	if err := j.deletePod(ctx, j.remote, &grace); err != nil {
		return fmt.Errorf("cannot stop the remote pod: %w", err)
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.live.stopSent = j.stopBy
	return nil
}
