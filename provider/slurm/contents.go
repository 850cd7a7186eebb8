package slurm

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"maps"
	"reflect"
	"slices"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/podspec"
	"github.com/vkubelet/vkubelet/provider/slurm/batch"
	"github.com/vkubelet/vkubelet/provider/slurm/spool"
)

const (
	resolveTimeout = 30 * time.Second
	keySize        = 32
)

// contents is a pod's Manifest, and what the next one is made from.
type contents struct {
	// manifest is the latest. It is replaced, and never modified.
	manifest *spool.Manifest
	// dirty says that something below has changed since the Manifest was composed.
	dirty bool

	// pod, inputs, filesVersion and exports are those of the latest Sync.
	pod          *v1.Pod
	inputs       provider.Inputs
	filesVersion uint64
	exports      *spool.Exports
	// asked counts the reasons to resolve the inputs. The others say how many of them have been met.
	asked, resolvedFor, composedFor uint64
	// resolved is for resolvedPod, which is nil until this agent has resolved anything.
	resolved    resolvedInputs
	resolvedPod *v1.Pod

	// images is by container. imageFiles has every file that the job has been given, as a container may still run from an old one.
	images     map[string]*containerImage
	imageFiles []string
	// verifyDue says that the images' files should be looked for, as a site may purge the shared folder.
	verifyDue bool

	// request is that of the next attempt to submit the job, and nil until it has been worked out.
	request   *batch.Request
	binary    string
	timeLimit time.Duration
	stopBy    time.Time
}

// adopt goes on from the Manifest of an earlier agent.
func (c *contents) adopt(manifest *spool.Manifest) {
	c.manifest = manifest
	c.binary = manifest.Binary
	c.timeLimit = manifest.TimeLimit
	if !isRetired(manifest) {
		c.stopBy = earliest(c.stopBy, manifest.StopBy)
	}
	c.images = map[string]*containerImage{}
	for name, container := range manifest.Containers {
		if image := container.Image; image != nil {
			c.images[name] = &containerImage{name: image.Name, image: image}
			c.imageFiles = append(c.imageFiles, image.File)
		}
	}
}

func (c *contents) want(pod *v1.Pod, in provider.Inputs, filesVersion uint64) {
	c.inputs = in
	if pod = forJob(pod); filesVersion != c.filesVersion || !equality.Semantic.DeepEqual(pod, c.pod) {
		c.pod, c.filesVersion = pod, filesVersion
		c.asked++
	}
}

// forJob leaves out what changes with each write of the pod's status, which would rewrite the Manifest.
func forJob(pod *v1.Pod) *v1.Pod {
	trimmed := &v1.Pod{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}
	trimmed.ResourceVersion, trimmed.ManagedFields, trimmed.Finalizers = "", nil, nil
	status := &pod.Status
	trimmed.Status = v1.PodStatus{StartTime: status.StartTime, HostIP: status.HostIP, HostIPs: status.HostIPs, QOSClass: status.QOSClass}
	return trimmed
}

func (c *contents) setExports(exports *spool.Exports) {
	if !reflect.DeepEqual(exports, c.exports) {
		c.exports, c.dirty = exports, true
	}
}

func (c *contents) setStopBy(by time.Time) {
	if by = earliest(c.stopBy, by); !by.Equal(c.stopBy) {
		c.stopBy, c.dirty = by, true
	}
}

func (c *contents) setTimeLimit(limit time.Duration) {
	if limit != c.timeLimit {
		c.timeLimit, c.dirty = limit, true
	}
}

// complete reports whether the pod has its images and could begin, so that no allocation is spent on waiting.
func (c *contents) complete() bool {
	if c.resolvedPod == nil || c.resolved.Blocked != nil {
		return false
	}
	return !slices.ContainsFunc(slices.Concat(c.resolvedPod.Spec.InitContainers, c.resolvedPod.Spec.Containers), func(spec v1.Container) bool {
		return c.images[spec.Name] == nil || c.images[spec.Name].image == nil
	})
}

// stopIsWritten reports whether a job that reads its Manifest now would stop.
func (j *podJob) stopIsWritten() bool {
	manifest := j.contents.manifest
	return manifest != nil && !manifest.StopBy.IsZero() && j.facts.folder.written == manifest.Revision
}

// keepManifest starts the tasks that bring the Manifest up to date, and take it to the job.
func (p *slurmProvider) keepManifest(j *podJob, m *moment) {
	f, c := &j.facts, &j.contents
	preparing := f.state() == statePreparing
	if c.inputs != nil && !f.stopping() {
		resolve := task{kind: taskResolve}
		if c.resolvedFor < c.asked {
			j.skipBackOff(resolve)
		}
		if c.resolvedFor < c.asked || len(c.resolved.Problems) > 0 {
			p.start(j, m, resolve, p.resolve)
		}
		p.keepImages(j, m)
		if preparing && c.complete() && c.request == nil {
			p.start(j, m, task{kind: taskRequest}, p.makeRequest)
		}
	}
	if f.outlivesSlurm(m) {
		c.setStopBy(m.now.Add(stopSlack))
	}

	// A pod that cannot be submitted yet leaves no Secrets in the folder.
	if c.dirty && (preparing && c.request != nil || !preparing && (c.manifest != nil || c.resolvedPod != nil)) {
		p.start(j, m, task{kind: taskCompose}, p.compose)
	}
	if c.manifest == nil {
		return
	}
	if c.manifest.Revision != f.folder.written {
		p.start(j, m, task{kind: taskWrite}, p.writeManifest)
	}
	if j.link != nil && c.manifest.Revision != j.sent {
		p.start(j, m, task{kind: taskSend}, p.sendManifest)
	}
}

var errInputsMissing = errors.New("some of the pod's inputs are missing")

func (p *slurmProvider) resolve(j *podJob) work {
	c := &j.contents
	pod, in, last, asked := c.pod, c.inputs, c.manifest, c.asked
	return func() (commit func(), err error) {
		ctx, cancel := context.WithTimeout(j.preparing, resolveTimeout)
		defer cancel()
		resolved := resolveInputs(ctx, pod, in, last)
		if j.preparing.Err() != nil {
			return nil, j.preparing.Err()
		}
		if len(resolved.Problems) > 0 {
			err = errInputsMissing
		}
		return func() {
			for _, problem := range resolved.Problems {
				if !slices.Contains(c.resolved.Problems, problem) {
					p.event(j, provider.Event{Container: problem.Container, Warning: true, Reason: problem.EventReason, Message: problem.Waiting.Message})
				}
			}
			if pod != c.resolvedPod {
				c.request = nil
			}
			c.resolved, c.resolvedPod = resolved, pod
			c.resolvedFor = asked
			c.dirty = true
		}, err
	}
}

// compose makes a new Manifest, unless that would equal the last.
func (p *slurmProvider) compose(j *podJob) work {
	c := &j.contents
	c.dirty = false
	last, resolvedFor := c.manifest, c.resolvedFor
	next := c.draft()
	// A job keeps the settings and the resources that it was submitted with.
	if last == nil || j.facts.state() == statePreparing {
		next.Site = p.settings.site()
		if config := p.capacity.config.Load(); config != nil {
			next.KillWait = &config.KillWait
			next.Site.PrivatePaths = slices.Concat(next.Site.PrivatePaths, config.SocketPaths)
		}
	} else if isResized(last.Pod, next.Pod) {
		next.Pod = withResourcesOf(last.Pod, next.Pod)
	}
	return func() (func(), error) {
		// The Manifest may be megabytes long, so it is compared with no lock held.
		if last != nil && sameJSON(last, next) {
			next = last
		} else {
			next.Revision = nextRevision(last)
		}
		return func() { c.manifest, c.composedFor = next, resolvedFor }, nil
	}
}

// draft returns the last Manifest with all that has changed since.
func (c *contents) draft() *spool.Manifest {
	var next spool.Manifest
	if c.manifest != nil {
		next = *c.manifest
	} else {
		next.Key = make([]byte, keySize)
		rand.Read(next.Key)
	}
	next.Binary, next.TimeLimit, next.StopBy = c.binary, c.timeLimit, c.stopBy
	if c.resolvedPod == nil {
		return &next
	}
	deadline, _ := podspec.ActiveUntil(c.resolvedPod, &c.resolvedPod.Status)
	next.Pod, next.Deadline = c.resolvedPod, deadline.UTC()
	next.Volumes, next.PodIPToken = c.resolved.Volumes, c.resolved.PodIPToken
	next.Exports = c.exports
	next.Containers = maps.Clone(c.resolved.Containers)
	if c.manifest != nil && !isRetired(c.manifest) && c.awaitsPull() {
		// The job goes on with the old spec until the pull has succeeded or failed.
		next.Pod = &v1.Pod{ObjectMeta: next.Pod.ObjectMeta, Spec: c.manifest.Pod.Spec, Status: next.Pod.Status}
		for name, container := range next.Containers {
			last := c.manifest.Containers[name]
			container.Image = last.Image
			if last.Image == nil {
				container.Waiting = last.Waiting
			}
			next.Containers[name] = container
		}
		return &next
	}
	for name, pulled := range c.images {
		container := next.Containers[name]
		container.Image = pulled.image
		container.Waiting = cmp.Or(pulled.waiting, container.Waiting)
		next.Containers[name] = container
	}
	return &next
}

// awaitsPull reports whether the first pull of some image has yet to end.
func (c *contents) awaitsPull() bool {
	return slices.ContainsFunc(podspec.Containers(c.resolvedPod), func(spec podspec.Container) bool {
		pulled := c.images[spec.Name]
		return pulled == nil || pulled.name != spec.Image || pulled.image == nil && pulled.waiting == nil
	})
}

// isResized compares two versions of a pod.
func isResized(old, pod *v1.Pod) bool {
	same := func(a, b v1.Container) bool { return equality.Semantic.DeepEqual(a.Resources, b.Resources) }
	return !slices.EqualFunc(old.Spec.InitContainers, pod.Spec.InitContainers, same) ||
		!slices.EqualFunc(old.Spec.Containers, pod.Spec.Containers, same) ||
		!equality.Semantic.DeepEqual(old.Spec.Resources, pod.Spec.Resources)
}

func withResourcesOf(old, pod *v1.Pod) *v1.Pod {
	pod = pod.DeepCopy()
	pod.Spec.Resources = old.Spec.Resources
	was := podspec.Containers(old)
	for i, container := range podspec.Containers(pod) {
		if i < len(was) {
			container.Resources = was[i].Resources
		}
	}
	return pod
}

func sameJSON(a, b *spool.Manifest) bool {
	first, firstErr := json.Marshal(a)
	second, secondErr := json.Marshal(b)
	return firstErr == nil && secondErr == nil && bytes.Equal(first, second)
}

// nextRevision follows the clock, so that it also passes a revision that was sent and never reached the folder.
func nextRevision(last *spool.Manifest) int64 {
	now := time.Now().UnixMilli()
	if last == nil {
		return now
	}
	return max(last.Revision+1, now)
}

// heldBy says why a container keeps the pod's job from being submitted, or returns nil.
func (j *podJob) heldBy(container string) *v1.ContainerStateWaiting {
	c := &j.contents
	if pulled := c.images[container]; pulled != nil && pulled.waiting != nil {
		return pulled.waiting
	}
	if blocked := c.resolved.Blocked; blocked != nil && (blocked.Container == "" || blocked.Container == container) {
		return &blocked.Waiting
	}
	if j.facts.queue.away {
		return &v1.ContainerStateWaiting{Reason: reasonControllerAway, Message: "The job is submitted once Slurm's controller answers again"}
	}
	for _, kind := range []taskKind{taskRead, taskRequest, taskWrite, taskSubmit} {
		if err := j.tasks[task{kind: kind}].err; err != nil {
			return &v1.ContainerStateWaiting{Reason: reasonNotSubmitted, Message: err.Error()}
		}
	}
	return nil
}
