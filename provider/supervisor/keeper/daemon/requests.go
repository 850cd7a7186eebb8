package daemon

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"k8s.io/client-go/util/workqueue"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/supervisor/keeper"
)

func (s *server) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			s.log.Error("could not accept a client", "error", err)
			time.Sleep(time.Second)
			continue
		}
		go s.serve(keeper.NewConn(conn))
	}
}

func (s *server) serve(client *keeper.Conn) {
	defer func() { _ = client.Close() }()
	s.mu.Lock()
	refused := s.refusing
	s.clients++
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.clients--
		s.resetIdleTimer()
	}()
	// Clients take the Hello as a sign of health, so it must not be sent while the reaper is stuck.
	s.processes.reaper.collect()
	if refused || client.Encode(keeper.Hello{Version: keeper.ProtocolVersion, PID: os.Getpid()}) != nil {
		return
	}

	var req keeper.Request
	err := client.Decode(&req)
	switch {
	case err != nil:
		err = fmt.Errorf("read the request: %w", err)
	case req.Version != keeper.ProtocolVersion:
		err = keeper.ProtocolMismatch(keeper.ProtocolVersion, req.Version)
	case req.Op == keeper.OpSubscribe:
		s.subscribers.serve(client)
		return
	case req.Op == keeper.OpAttach:
		s.attach(client, &req)
		return
	case req.Op == keeper.OpShutdown:
		if err = s.shutdown(); err == nil {
			defer notify(s.shutdownRequested)
		}
	default:
		err = s.handle(&req)
	}
	// Without a reply, the client asks the next keeper.
	if !errors.Is(err, errStopping) {
		_ = client.Encode(keeper.ReplyTo(err))
	}
}

func (s *server) handle(req *keeper.Request) error {
	if !slices.Contains([]keeper.Operation{keeper.OpStart, keeper.OpStartContainer, keeper.OpSignal, keeper.OpRemove}, req.Op) {
		return fmt.Errorf("the running keeper does not know the request %q; restart it to use this version's", req.Op)
	}
	if err := keeper.ValidateID(req.ID); err != nil {
		return err
	}
	switch {
	case req.Op == keeper.OpSignal:
		return s.signal(req.ID, syscall.Signal(req.Signal))
	case req.Op == keeper.OpRemove:
		return s.remove(req.ID)
	case req.Task == nil:
		return errors.New("the request describes no task")
	default:
		return s.start(req.ID, req.Task)
	}
}

func (s *server) signal(id string, sig syscall.Signal) error {
	if t := s.runningTask(id); t != nil {
		return t.main.signal(sig)
	}
	state, err := s.store.State(id)
	switch {
	case err != nil || state.Phase == keeper.Exited:
		return err
	case isClosed(s.stopping):
		return errStopping
	default:
		return provider.ErrNotFound
	}
}

func (s *server) remove(id string) error {
	for {
		t, mine, err := s.claim(id)
		if err != nil {
			return err
		}
		if mine {
			defer s.release(t)
		} else if !t.awaitRunning() {
			continue
		}
		state, err := s.store.State(id)
		switch {
		case err != nil:
			return err
		case state.Phase == keeper.Running:
			return errors.New("the task is running")
		case mine:
			return t.dir.Remove()
		}
		<-t.released
	}
}

// subscribers tells agents which tasks have changed. A slow agent blocks nothing, because its
// queue holds each task's ID at most once.
type subscribers struct {
	mu     sync.Mutex
	queues map[*workqueue.Typed[string]]struct{}
}

func (s *subscribers) publish(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for changed := range s.queues {
		changed.Add(id)
	}
}

// serve streams changes until the client disconnects.
func (s *subscribers) serve(client *keeper.Conn) {
	changed := workqueue.NewTyped[string]()
	s.mu.Lock()
	s.queues[changed] = struct{}{}
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.queues, changed)
	}()
	if client.Encode(keeper.Reply{}) != nil {
		return
	}
	go func() {
		defer changed.ShutDown()
		_, _ = io.Copy(io.Discard, client.Conn)
	}()
	for {
		id, disconnected := changed.Get()
		if disconnected || client.Encode(keeper.ChangeFrame{ID: id}) != nil {
			return
		}
		changed.Done(id)
	}
}
