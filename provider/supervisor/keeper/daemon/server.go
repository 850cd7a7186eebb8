package daemon

import (
	"fmt"
	"log/slog"
	"maps"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"k8s.io/client-go/util/workqueue"

	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
	"github.com/vkubelet/vkubelet/provider/supervisor/proc"
	"github.com/vkubelet/vkubelet/provider/supervisor/procio"
)

const (
	// idleDelay is how long a keeper that the agent started waits for work.
	idleDelay = 2 * time.Second
	// trimDelay is how long after the last start or exit the keeper gives memory back.
	trimDelay = 2 * time.Second
	// diskWorkers bounds the threads that a burst of starts or ends blocks in syncs.
	diskWorkers = 8
	// diskHoldTimeout is how long one task can keep others from the disk.
	diskHoldTimeout = time.Second
)

// server is the keeper's state, and answers its clients.
type server struct {
	store     keeper.TaskStore
	log       *slog.Logger
	processes *processManager
	buffers   procio.BufferPool
	// throttle is shared by all tasks' output; see throttled.
	throttle    chan struct{}
	subscribers subscribers
	diskLimiter chan struct{}
	// stopping is closed when the keeper takes no more work.
	stopping chan struct{}
	// shutdownRequested asks the keeper to exit.
	shutdownRequested chan struct{}
	// idleTimer fires idleDelay after the last task or client has gone.
	idleTimer *time.Timer
	// trimTimer fires trimDelay after the last task has come or gone.
	trimTimer *time.Timer

	mu      sync.Mutex
	tasks   map[string]*task
	clients int
	// refusing says that the keeper is about to exit, and takes no new client or task.
	refusing bool
}

func newServer(store keeper.TaskStore, log *slog.Logger) *server {
	return &server{
		store:             store,
		log:               log,
		processes:         &processManager{reaper: startReaper(), killer: new(proc.Killer), log: log},
		subscribers:       subscribers{queues: map[*workqueue.Typed[string]]struct{}{}},
		diskLimiter:       make(chan struct{}, diskWorkers),
		stopping:          make(chan struct{}),
		throttle:          make(chan struct{}, 1),
		shutdownRequested: make(chan struct{}, 1),
		idleTimer:         time.NewTimer(idleDelay),
		trimTimer:         time.NewTimer(trimDelay),
		tasks:             map[string]*task{},
	}
}

// run recovers the tasks, and serves until the keeper should stop.
func (s *server) run(listener net.Listener, ready *os.File, signals <-chan os.Signal) error {
	onDemand := ready != nil
	deleted := watchDeletion(s.store, s.log)
	if err := s.recoverTasks(); err != nil {
		return err
	}
	go s.accept(listener)
	s.log.Info("keeper started", "pid", os.Getpid(), "onDemand", onDemand)
	procio.Close(ready)

	for {
		select {
		case sig := <-signals:
			s.log.Info("keeper stopping; tasks run on", "signal", sig)
			return nil
		case <-s.shutdownRequested:
			return nil
		case <-s.idleTimer.C:
			if onDemand && s.refuseIfIdle() {
				return nil
			}
		case <-s.trimTimer.C:
			trimMemory()
		case <-deleted:
			time.Sleep(deletionDelay)
			s.killUnrecorded()
			return fmt.Errorf("the lock or the socket in %s was deleted", s.store.Dir)
		}
	}
}

// acquireDisk waits for a slot in diskLimiter. The slot is freed after diskHoldTimeout if the caller hangs.
func (s *server) acquireDisk() (done func()) {
	s.diskLimiter <- struct{}{}
	overdue := time.AfterFunc(diskHoldTimeout, func() { <-s.diskLimiter })
	return func() {
		if overdue.Stop() {
			<-s.diskLimiter
		}
	}
}

// claim returns the task that holds id. mine says that this call created it, so the caller must release it.
func (s *server) claim(id string) (t *task, mine bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refusing {
		return nil, false, errStopping
	}
	if t := s.tasks[id]; t != nil {
		return t, false, nil
	}
	dir, log := s.store.Task(id), s.log.With("task", id)
	t = &task{
		id: id, dir: dir, log: log, io: &taskIO{dir: dir, buffers: &s.buffers, throttle: s.throttle, log: log},
		running: make(chan struct{}), released: make(chan struct{}),
	}
	s.tasks[id] = t
	s.trimTimer.Reset(trimDelay)
	return t, true, nil
}

func (s *server) release(t *task) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.tasks, t.id)
	close(t.released)
	s.trimTimer.Reset(trimDelay)
	s.resetIdleTimer()
}

// resetIdleTimer is called with mu held.
func (s *server) resetIdleTimer() {
	if len(s.tasks) == 0 && s.clients == 0 {
		s.idleTimer.Reset(idleDelay)
	}
}

// runningTask waits for a start in flight. It returns nil if the task does not run.
func (s *server) runningTask(id string) *task {
	s.mu.Lock()
	t := s.tasks[id]
	s.mu.Unlock()
	if t == nil || !t.awaitRunning() {
		return nil
	}
	return t
}

func (s *server) allTasks() []*task {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.tasks))
}

// refuseIfIdle refuses all further clients, if there is neither a client nor a task.
// A client that is refused gets no Hello, and starts the next keeper.
func (s *server) refuseIfIdle() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refusing = s.refusing || len(s.tasks) == 0 && s.clients == 0
	return s.refusing
}

// stop records the tasks that have ended, and leaves the rest to the next keeper.
// It reports whether the process still has children, which it no longer reaps.
func (s *server) stop() (hasChildren bool) {
	s.mu.Lock()
	s.refusing = true
	s.mu.Unlock()
	tasks := s.allTasks()
	s.processes.reaper.collect()
	close(s.stopping)
	s.awaitRelease(tasks)
	hasChildren = s.processes.reaper.stop()
	for _, t := range tasks {
		if !isClosed(t.running) || t.main.adopted {
			continue
		}
		select {
		case end := <-t.main.exits:
			// The child was reaped after supervise had stopped waiting for it.
			t.prepareExit(end)
			logUnreadOutput(t.dir, &t.run)
		default:
			if isClosed(t.released) {
				t.heldOutput.keepAcrossExec()
			}
		}
	}
	return hasChildren
}

func (s *server) awaitRelease(tasks []*task) {
	timeout := time.After(keeper.StopTimeout)
	for _, t := range tasks {
		select {
		case <-t.released:
		case <-timeout:
			t.log.Warn("stopped waiting for a task")
			return
		}
	}
}

// killUnrecorded ends the tasks that no later keeper could find.
func (s *server) killUnrecorded() {
	var killed []*task
	for _, t := range s.allTasks() {
		if run, _, err := s.store.ReadRun(t.id); run == nil && err == nil && isClosed(t.running) {
			if err := t.main.signal(syscall.SIGKILL); err == nil {
				killed = append(killed, t)
			}
		}
	}
	s.awaitRelease(killed)
}

// shutdown refuses all further work, once the starts and ends in flight are over.
func (s *server) shutdown() error {
	for {
		for _, t := range s.allTasks() {
			if t.awaitRunning() {
				if state, err := s.store.State(t.id); err == nil && state.Phase == keeper.Running {
					return fmt.Errorf("task %s is running", t.id)
				}
			}
			<-t.released
		}
		s.mu.Lock()
		idle := len(s.tasks) == 0
		s.refusing = s.refusing || idle
		s.mu.Unlock()
		if idle {
			return nil
		}
	}
}
