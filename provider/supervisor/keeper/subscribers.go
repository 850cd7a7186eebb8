package keeper

import "sync"

// subscribers tells agents which tasks have changed. One that is slow holds
// nothing up, and hears of each task once.
type subscribers struct {
	mu  sync.Mutex
	all map[*subscriber]struct{}
}

type subscriber struct {
	wake    chan struct{}
	changed map[string]struct{}
}

func (s *subscribers) publish(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for sub := range s.all {
		sub.changed[id] = struct{}{}
		nudge(sub.wake)
	}
}

// serve streams changes until the client goes.
func (s *subscribers) serve(client *link) {
	sub := &subscriber{wake: make(chan struct{}, 1), changed: map[string]struct{}{}}
	s.mu.Lock()
	s.all[sub] = struct{}{}
	s.mu.Unlock()
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.all, sub)
	}()
	if client.Encode(reply{}) != nil {
		return
	}
	gone := make(chan struct{})
	go func() {
		defer close(gone)
		for client.Decode(&struct{}{}) == nil {
			continue
		}
	}()
	for {
		select {
		case <-gone:
			return
		case <-sub.wake:
		}
		s.mu.Lock()
		changed := sub.changed
		sub.changed = map[string]struct{}{}
		s.mu.Unlock()
		for id := range changed {
			if client.Encode(changeFrame{ID: id}) != nil {
				return
			}
		}
	}
}
