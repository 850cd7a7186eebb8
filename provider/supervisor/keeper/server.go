package keeper

import (
	"log/slog"
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"
)

const (
	// idleDelay is how long a keeper that the agent started waits for work.
	idleDelay = 2 * time.Second
	// stopTimeout bounds the wait for starts and ends in flight.
	stopTimeout = 10 * time.Second
	// diskWorkers bounds the threads that a burst of starts or ends blocks in syncs.
	diskWorkers = 8
	// diskTurn is how long one task can keep others from the disk.
	diskTurn = time.Second
)

// server is the keeper's state, and answers its clients.
type server struct {
	store  store
	log    *slog.Logger
	host   *host
	chunks chunkPool
	// rests is where streams that flood their logs queue up.
	rests       chan struct{}
	subscribers subscribers
	disk        chan struct{}
	// stopping is closed when the keeper takes no more work.
	stopping chan struct{}
	// dismissed asks the keeper to exit.
	dismissed chan struct{}
	// idle fires idleDelay after the last task or client has gone.
	idle *time.Timer
	// quiet fires trimDelay after the last task has come or gone.
	quiet *time.Timer

	mu      sync.Mutex
	tasks   map[string]*task
	clients int
	refuses bool
}

func newServer(store store, log *slog.Logger) *server {
	return &server{
		store:       store,
		log:         log,
		host:        &host{reaper: startReaper(), killer: new(killer), log: log},
		subscribers: subscribers{all: map[*subscriber]struct{}{}},
		disk:        make(chan struct{}, diskWorkers),
		stopping:    make(chan struct{}),
		rests:       make(chan struct{}, 1),
		dismissed:   make(chan struct{}, 1),
		idle:        time.NewTimer(idleDelay),
		quiet:       time.NewTimer(trimDelay),
		tasks:       map[string]*task{},
	}
}

// useDisk waits for a turn, which ends by itself if the caller hangs.
func (s *server) useDisk() (done func()) {
	s.disk <- struct{}{}
	overdue := time.AfterFunc(diskTurn, func() { <-s.disk })
	return func() {
		if overdue.Stop() {
			<-s.disk
		}
	}
}

// claim returns the task that holds id; mine says that this call made it.
func (s *server) claim(id string) (t *task, mine bool, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.refuses {
		return nil, false, errStopping
	}
	if t := s.tasks[id]; t != nil {
		return t, false, nil
	}
	dir, log := s.store.task(id), s.log.With("task", id)
	t = &task{
		id: id, dir: dir, log: log, console: &console{dir: dir, chunks: &s.chunks, rests: s.rests, log: log},
		running: make(chan struct{}), released: make(chan struct{}),
	}
	s.tasks[id] = t
	s.quiet.Reset(trimDelay)
	return t, true, nil
}

func (s *server) release(t *task) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.tasks, t.id)
	close(t.released)
	s.quiet.Reset(trimDelay)
	s.noteIdle()
}

// noteIdle needs mu.
func (s *server) noteIdle() {
	if len(s.tasks) == 0 && s.clients == 0 {
		s.idle.Reset(idleDelay)
	}
}

// runningTask waits out a start in flight. It returns nil if the task does not run.
func (s *server) runningTask(id string) *task {
	s.mu.Lock()
	t := s.tasks[id]
	s.mu.Unlock()
	if t == nil || !t.runs() {
		return nil
	}
	return t
}

func (s *server) allTasks() []*task {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.tasks))
}

// retire refuses all further clients, if there is neither a client nor a task.
// A client that is refused gets no hello, and starts the next keeper.
func (s *server) retire() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refuses = s.refuses || len(s.tasks) == 0 && s.clients == 0
	return s.refuses
}

// stop records the tasks that have ended, and leaves the rest to the next keeper.
// It reports whether the process still has children, which it no longer reaps.
func (s *server) stop() (hasChildren bool) {
	s.mu.Lock()
	s.refuses = true
	s.mu.Unlock()
	tasks := s.allTasks()
	s.host.reaper.collect()
	close(s.stopping)
	s.awaitRelease(tasks)
	hasChildren = s.host.reaper.stop()
	for _, t := range tasks {
		if !isClosed(t.running) || t.adopted {
			continue
		}
		select {
		case end := <-t.main.ended():
			// The child was reaped after its task had been left.
			t.noteEnd(end)
			t.dir.logUnreadOutput(&t.run)
		default:
			if isClosed(t.released) {
				t.heldOutput.keepAcrossExec()
			}
		}
	}
	return hasChildren
}

func (s *server) awaitRelease(tasks []*task) {
	patience := time.After(stopTimeout)
	for _, t := range tasks {
		select {
		case <-t.released:
		case <-patience:
			t.log.Warn("Stopped waiting for a task")
			return
		}
	}
}

// killUnrecorded ends the tasks that no later keeper could find.
func (s *server) killUnrecorded() {
	var killed []*task
	for _, t := range s.allTasks() {
		if run, _, err := s.store.readRun(t.id); run == nil && err == nil && isClosed(t.running) {
			if err := t.main.signal(syscall.SIGKILL); err == nil {
				killed = append(killed, t)
			}
		}
	}
	s.awaitRelease(killed)
}
