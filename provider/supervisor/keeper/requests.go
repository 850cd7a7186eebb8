package keeper

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/provider"
)

func (s *server) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			s.log.Error("Could not accept a client", "err", err)
			time.Sleep(time.Second)
			continue
		}
		go s.serve(newLink(conn))
	}
}

func (s *server) serve(client *link) {
	defer func() { _ = client.Close() }()
	s.mu.Lock()
	refused := s.refuses
	s.clients++
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.clients--
		s.noteIdle()
	}()
	// The hello is the sign of health, so it waits for the reaper's lock as well.
	s.host.reaper.collect()
	if refused || client.Encode(hello{Version: protocolVersion, PID: os.Getpid()}) != nil {
		return
	}

	var req request
	err := client.Decode(&req)
	switch {
	case err != nil:
		err = fmt.Errorf("read the request: %w", err)
	case req.Version != protocolVersion:
		err = protocolMismatch(protocolVersion, req.Version)
	case req.Op == opSubscribe:
		s.subscribers.serve(client)
		return
	case req.Op == opAttach:
		s.attach(client, &req)
		return
	case req.Op == opShutdown:
		if err = s.shutdown(); err == nil {
			defer nudge(s.dismissed)
		}
	default:
		err = s.perform(&req)
	}
	// Without a reply, the client asks the next keeper.
	if !errors.Is(err, errStopping) {
		_ = client.Encode(replyTo(err))
	}
}

func (s *server) perform(req *request) error {
	if !slices.Contains([]operation{opStart, opStartContainer, opSignal, opRemove}, req.Op) {
		return fmt.Errorf("the running keeper does not know the request %q; restart it to use this version's", req.Op)
	}
	if err := validateID(req.ID); err != nil {
		return err
	}
	switch {
	case req.Op == opSignal:
		return s.signal(req.ID, syscall.Signal(req.Signal))
	case req.Op == opRemove:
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
	state, err := s.store.state(id)
	switch {
	case err != nil || state.Phase == Exited:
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
		} else if !t.runs() {
			continue
		}
		state, err := s.store.state(id)
		switch {
		case err != nil:
			return err
		case state.Phase == Running:
			return errors.New("the task is running")
		case mine:
			return t.dir.remove()
		}
		<-t.released
	}
}
