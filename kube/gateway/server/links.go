package server

import (
	"context"
	"sync"
	"time"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/services"
	"github.com/vkubelet/vkubelet/provider/tunnel"
)

// linkGrace is how long a node without a link still counts as linked, so that a quick restart of either side changes no endpoint.
const linkGrace = 3 * time.Second

// link is one session with a node's agent. Its fields never change.
type link struct {
	session     *tunnel.Session
	key         gateway.Fingerprint
	hello       gateway.Hello
	kubeletPort int32
}

func (l *link) isUp() bool { return l != nil && l.session.Context().Err() == nil }

// links has the newest link of each node.
type links struct {
	// stateChanged is called without the lock.
	stateChanged func(node string)
	attached     broadcast

	mu     sync.Mutex
	byNode map[string]*link
	// expired has the links that ended more than linkGrace ago. They stay in byNode for their Hello.
	expired map[string]bool
	// starting is the grace of the nodes that have not linked to this process yet.
	starting bool
}

func newLinks(stateChanged func(node string)) *links {
	return &links{stateChanged: stateChanged, byNode: map[string]*link{}, expired: map[string]bool{}, starting: true}
}

// startGrace is for the moment at which the nodes can learn of this process.
func (ls *links) startGrace(members func() []string) {
	time.AfterFunc(linkGrace, func() {
		ls.mu.Lock()
		ls.starting = false
		ls.mu.Unlock()
		for _, name := range members() {
			ls.stateChanged(name)
		}
	})
}

// attach makes the link its node's, and ends the one before. authorize runs under the lock
// that cutIf takes, so no change to the Node can pass unseen between the two.
func (ls *links) attach(l *link, authorize func() error) error {
	name := l.hello.Node
	ls.mu.Lock()
	if err := authorize(); err != nil {
		ls.mu.Unlock()
		return err
	}
	old := ls.byNode[name]
	ls.byNode[name] = l
	delete(ls.expired, name)
	ls.mu.Unlock()

	if old != nil {
		old.cut()
	}
	context.AfterFunc(l.session.Context(), func() { time.AfterFunc(linkGrace, func() { ls.expire(l) }) })
	ls.attached.notify()
	ls.stateChanged(name)
	return nil
}

// cut does not wait, as closing TLS takes seconds if the peer has stopped reading.
func (l *link) cut() { go l.session.Close() }

func (ls *links) expire(l *link) {
	name := l.hello.Node
	ls.mu.Lock()
	if ls.byNode[name] == l {
		ls.expired[name] = true
	}
	ls.mu.Unlock()
	ls.stateChanged(name)
}

// get returns the node's newest link, which may have ended, or nil.
func (ls *links) get(node string) *link {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return ls.byNode[node]
}

// await returns a link of the node that is up and is not the failed one, or nil once ctx ends.
func (ls *links) await(ctx context.Context, node string, failed *link) (l *link) {
	if ls.attached.await(ctx, func() bool {
		l = ls.get(node)
		return l != failed && l.isUp()
	}) {
		return l
	}
	return nil
}

// state leaves Member to the caller.
func (ls *links) state(node string) services.NodeState {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if l := ls.byNode[node]; l != nil {
		return services.NodeState{Linked: !ls.expired[node], DialsPods: l.hello.DialsPods}
	}
	return services.NodeState{Awaited: ls.starting, DialsPods: true}
}

func (ls *links) cutIf(node string, condition func(*link) bool) {
	if l := ls.get(node); l.isUp() && condition(l) {
		l.cut()
	}
}

// forget is for a Node that has left.
func (ls *links) forget(node string) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if l := ls.byNode[node]; l != nil {
		l.cut()
	}
	delete(ls.byNode, node)
	delete(ls.expired, node)
}

func (ls *links) closeAll() {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	for _, l := range ls.byNode {
		l.cut()
	}
}
