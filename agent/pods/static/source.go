// Package static reads static pods from files on the node, and follows the files as they change.
//
// No API server sees these pods before they run, so this package gives them their defaults and validates them.
package static

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	v1 "k8s.io/api/core/v1"

	"github.com/vkubelet/vkubelet/agent/reload"
	"github.com/vkubelet/vkubelet/kube"
)

const (
	// settleTime is the least time between two scans, and so how long a writer may pause within a save.
	settleTime = 500 * time.Millisecond
	// rescanPeriod is for changes that raise no notification, as on a network file system. It is the kubelet's.
	rescanPeriod = 20 * time.Second
	// scanTimeout is how long anyone waits for the files, whose file system may hang.
	scanTimeout = 3 * time.Second
)

var errNoAnswer = fmt.Errorf("its file system has not answered in %s", scanTimeout)

// Options configure a Source.
type Options struct {
	// Path is a folder of manifests, or one manifest. It need not exist. If it is empty, there are no pods.
	Path     string
	NodeName string
	// StateDir is the agent's. The last good version of each manifest is kept in it.
	StateDir string
	Log      *slog.Logger
}

// Source has the static pods that the files ask for.
type Source struct {
	log          *slog.Logger
	files        *fileSet
	store        *store
	rescanPeriod time.Duration
	// logged has the problems of the last scan, so that each is logged once while it lasts.
	logged map[problemKey]bool
	// opened is closed after the first scan, which owns the fields above until then.
	opened chan struct{}

	mu        sync.Mutex
	manifests []*manifest
}

// Open reads the files once. Whatever is wrong with them is logged, and is no reason for the agent
// to stop. If their file system hangs, the Source has their last good versions until it answers.
func Open(options Options) *Source {
	return open(options, newFileSet(options.Path, options.NodeName))
}

func open(options Options, files *fileSet) *Source {
	s := &Source{log: options.Log, files: files, store: newStore(options.StateDir, options.Log), rescanPeriod: rescanPeriod}
	files.restore(s.store.load(options.NodeName))
	s.manifests, _ = files.resolve()
	s.opened = inBackground(func() {
		files.scan()
		s.publish(nil)
	})
	if !endsInTime(s.opened) {
		s.logNoAnswer()
	}
	return s
}

// inBackground returns a channel that is closed once scan has returned.
func inBackground(scan func()) chan struct{} {
	done := make(chan struct{})
	go func() {
		defer close(done)
		scan()
	}()
	return done
}

func endsInTime(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	case <-time.After(scanTimeout):
		return false
	}
}

func (s *Source) logNoAnswer() {
	problem{kind: unreadablePath, path: s.files.path, err: errNoAnswer}.log(s.log)
}

// Pods returns the pods in the order of their namespaces and names. A pod never changes: an edit gives it another UID.
func (s *Source) Pods() []*v1.Pod {
	s.mu.Lock()
	defer s.mu.Unlock()
	return podsOf(s.manifests)
}

// Run follows the files until ctx ends, and calls changed whenever Pods may have a new result.
func (s *Source) Run(ctx context.Context, changed func()) error {
	select {
	case <-s.opened:
		// Open may have returned before the first scan did.
		changed()
	case <-ctx.Done():
	}
	for s.files.path != "" && ctx.Err() == nil {
		s.scanAndWait(ctx, changed)
	}
	<-ctx.Done()
	return nil
}

// scanAndWait returns when the next scan is due.
func (s *Source) scanAndWait(ctx context.Context, changed func()) {
	hung := time.AfterFunc(scanTimeout, s.logNoAnswer)
	// The watch is made anew each time, as a change may have replaced the folder or led a link elsewhere.
	var problems []problem
	watch, err := reload.WatchFiles(s.files.paths())
	if err != nil {
		problems = append(problems, problem{kind: unwatched, path: s.files.path, err: err})
	} else {
		defer watch.Close()
	}
	s.files.scan()
	hung.Stop()
	if s.publish(problems) {
		changed()
	}

	kube.Sleep(ctx, settleTime)
	if !s.files.isSettled() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, s.rescanPeriod)
	defer cancel()
	if watch != nil {
		watch.AwaitChange(ctx)
	} else {
		<-ctx.Done()
	}
}

// publish makes the last scan's pods current, and reports whether they differ from those before.
func (s *Source) publish(otherProblems []problem) (changed bool) {
	manifests, problems := s.files.resolve()
	if err := s.store.save(manifests); err != nil {
		problems = append(problems, problem{kind: unsaved, path: string(s.store.folder), err: err})
	}
	s.logNew(append(problems, otherProblems...))

	s.mu.Lock()
	before := s.manifests
	s.manifests = manifests
	s.mu.Unlock()

	for _, m := range missingFrom(manifests, before) {
		s.log.Info("a static pod's manifest was changed or removed", "pod", m.key(), "uid", m.pod.UID, "path", m.path)
		changed = true
	}
	for _, m := range missingFrom(before, manifests) {
		s.log.Info("read a static pod", "pod", m.key(), "uid", m.pod.UID, "path", m.path)
		changed = true
	}
	return changed
}

func (s *Source) logNew(problems []problem) {
	logged := make(map[problemKey]bool, len(problems))
	for _, p := range problems {
		if !s.logged[p.key()] {
			p.log(s.log)
		}
		logged[p.key()] = true
	}
	s.logged = logged
}

// Check returns the pods that the files ask for now, and what an agent would log about them.
// Each problem names its file. Check changes nothing, and knows no earlier version of a bad file.
func Check(path, nodeName string) (pods []*v1.Pod, problems []error) {
	files := newFileSet(path, nodeName)
	if !endsInTime(inBackground(files.scan)) {
		return nil, []error{fmt.Errorf("%s: %w", path, errNoAnswer)}
	}
	manifests, found := files.resolve()
	for _, p := range found {
		problems = append(problems, fmt.Errorf("%s: %w", p.path, p.err))
	}
	return podsOf(manifests), problems
}

func podsOf(manifests []*manifest) []*v1.Pod {
	var pods []*v1.Pod
	for _, m := range manifests {
		pods = append(pods, m.pod.DeepCopy())
	}
	return pods
}

// missingFrom returns the manifests whose pods are not in list.
func missingFrom(list, manifests []*manifest) []*manifest {
	return slices.DeleteFunc(slices.Clone(manifests), func(m *manifest) bool {
		return slices.ContainsFunc(list, func(other *manifest) bool { return other.pod.UID == m.pod.UID })
	})
}
