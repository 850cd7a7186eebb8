// Package offline keeps on disk what the node's pods take from the cluster, so that they
// can start again after a boot with no API server.
//
// The folder holds one file for each pod, and one for each object that pods share. The
// store holds no content in memory: a file is read when a pod needs it, and compared
// before it is written.
package offline

import (
	"crypto/cipher"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/agent/config"
	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/inputs"
)

const folderName = "offline"

// Options is what Open needs.
type Options struct {
	// StateDir must be locked by the caller.
	StateDir string
	Pods     config.OfflinePods
	// Key encrypts Secrets. If it is nil, none are kept.
	Key []byte
	Log *slog.Logger
}

// Store holds the last known pods, with their objects and their Node. It is safe for concurrent use.
type Store struct {
	disk         disk
	policy       config.OfflinePods
	keepsSecrets bool
	log          *slog.Logger
	// wake tells Run that a file has changed.
	wake kube.Signal

	mu    sync.Mutex
	node  *v1.Node
	pods  map[types.UID]*podState
	files map[fileName]*fileState
	// progress is closed, and replaced, after each batch of writes.
	progress chan struct{}
}

// podState is guarded by the store's lock.
type podState struct {
	// pod is nil if its file is damaged. Once recording, it is the one that the resolver holds too.
	pod   *v1.Pod
	files []fileName
	// recording says that the ordinary controller has the pod, and will release it.
	recording bool
	// awaited says that a container's start has waited for the pod's files.
	awaited bool
}

// Open reads the last known pods, and deletes every file that they do not need or that the settings rule out.
// It fails only for a bad key: trouble with the disk must not keep the agent from its running pods.
func Open(opts Options) (*Store, error) {
	var aead cipher.AEAD
	if opts.Key != nil {
		var err error
		if aead, err = newAEAD(opts.Key); err != nil {
			return nil, fmt.Errorf("the key for Secrets on disk, %s: %w", config.OfflineKeyName, err)
		}
	}
	s := newStore(opts.StateDir, opts.Pods, aead != nil, opts.Log)
	s.disk.aead = aead
	if err := s.open(); err != nil {
		s.log.Warn("cannot open the record of the last known pods", "path", s.disk.folder, "error", err)
	}
	return s, nil
}

func (s *Store) open() error {
	if s.policy == config.OfflineNone {
		return os.RemoveAll(s.disk.folder)
	}
	unneeded, err := s.load()
	for _, name := range unneeded {
		if s.disk.remove(name) != nil {
			// Run tries again, and logs the error.
			s.files[name] = &fileState{}
		}
	}
	return err
}

// Inspect is Open for a process that only asks, even while an agent runs. It changes nothing.
// Having no key, it takes each Secret's file to be readable.
func Inspect(stateDir string, pods config.OfflinePods, secrets bool) (*Store, error) {
	s := newStore(stateDir, pods, secrets, slog.New(slog.DiscardHandler))
	if pods == config.OfflineNone {
		return s, nil
	}
	if _, err := s.load(); err != nil {
		return nil, fmt.Errorf("the last known pods: %w", err)
	}
	return s, nil
}

func newStore(stateDir string, policy config.OfflinePods, keepsSecrets bool, log *slog.Logger) *Store {
	s := &Store{
		disk:         disk{folder: filepath.Join(stateDir, folderName)},
		policy:       policy,
		keepsSecrets: keepsSecrets,
		log:          log,
		wake:         kube.NewSignal(),
		pods:         map[types.UID]*podState{},
		files:        map[fileName]*fileState{},
		progress:     make(chan struct{}),
	}
	// Static pods need these two, so they do not go with the last recorded pod.
	for _, name := range []fileName{nodeFile, clusterFile} {
		spare, _ := name.spare()
		s.acquire(name, spare)
	}
	return s
}

// load reads the pods and the Node, and returns the names of the files that nothing needs.
func (s *Store) load() (unneeded []fileName, err error) {
	names, err := s.disk.list()
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		if uid, isPod := name.podUID(); isPod {
			pod, err := s.disk.pod(uid)
			if err != nil {
				s.log.Warn("cannot read a last known pod", "uid", uid, "error", err)
			}
			s.setPod(uid, pod)
		}
	}
	if s.node, err = s.disk.node(); err != nil && !errors.Is(err, errNotKept) {
		s.log.Warn("cannot read the last known Node", "error", err)
	}
	for _, name := range names {
		if file := s.files[name]; file != nil {
			file.onDisk = true
		} else {
			unneeded = append(unneeded, name)
		}
	}
	return unneeded, nil
}

// setPod takes pod as the newest version, and keeps the files that it needs. The caller holds the lock.
func (s *Store) setPod(uid types.UID, pod *v1.Pod) *podState {
	state := s.pods[uid]
	if state == nil {
		state = &podState{}
		s.pods[uid] = state
	}
	before := state.files
	state.pod = pod
	state.files = []fileName{podFile(uid)}
	if pod != nil {
		if inputs.HasServiceLinks(pod) {
			state.files = append(state.files, servicesFile(pod.Namespace))
		}
		for source := range s.sourcesOf(pod) {
			state.files = append(state.files, sourceFile(source))
		}
	}
	s.acquire(state.files...)
	s.release(before...)
	return state
}

// sourcesOf returns the objects that are kept for the pod.
func (s *Store) sourcesOf(pod *v1.Pod) sets.Set[inputs.Source] {
	sources := sets.New[inputs.Source]()
	for _, ref := range inputs.References(pod) {
		if s.keeps(ref.Source) {
			sources.Insert(ref.Source)
		}
	}
	return sources
}

func (s *Store) keeps(source inputs.Source) bool {
	return source.Kind != inputs.SecretKind || s.keepsSecrets
}

// forget drops the pod, and each object of which it was the last. The caller holds the lock.
func (s *Store) forget(uid types.UID) {
	if state := s.pods[uid]; state != nil {
		delete(s.pods, uid)
		s.release(state.files...)
	}
}

// Retain forgets all other pods, except those that Recording has been given and has yet to release.
func (s *Store) Retain(uids []types.UID) {
	retained := sets.New(uids...)
	s.mu.Lock()
	defer s.mu.Unlock()
	for uid, state := range s.pods {
		if !retained.Has(uid) && !state.recording {
			s.forget(uid)
		}
	}
}

// Pods returns the last known pods by namespace and name, as they were given to Sync but
// for most of their status. They must not be modified.
func (s *Store) Pods() []*v1.Pod {
	s.mu.Lock()
	defer s.mu.Unlock()
	var pods []*v1.Pod
	for _, state := range s.pods {
		if state.pod != nil {
			pods = append(pods, trimPod(state.pod))
		}
	}
	slices.SortFunc(pods, func(a, b *v1.Pod) int { return strings.Compare(a.Namespace+" "+a.Name, b.Namespace+" "+b.Name) })
	return pods
}

// Node returns the last known Node, or nil. It must not be modified.
func (s *Store) Node() *v1.Node {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.node
}

// SetNode takes node, which must not be modified afterwards, as the last known. It never blocks.
func (s *Store) SetNode(node *v1.Node) {
	if s.policy == config.OfflineNone || node == nil {
		return
	}
	node = trimNode(node)
	s.mu.Lock()
	defer s.mu.Unlock()
	// The first save mends a damaged copy.
	if !s.files[nodeFile].current || !reflect.DeepEqual(node, s.node) {
		s.node = node
		s.save(nodeFile, func() (record, error) { return record{Node: node}, nil })
	}
}
