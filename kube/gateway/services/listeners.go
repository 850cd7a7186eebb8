package services

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/vkubelet/vkubelet/kube/gateway"
)

const (
	// maxPortsPerPod bounds what one pod takes of the range in its life, whatever its Services ask for.
	maxPortsPerPod = 100
	// drainTimeout lets clients read what a pod sent before it ended.
	drainTimeout = 10 * time.Second
)

var (
	errTooManyPorts = fmt.Errorf("a pod gets at most %d target ports in its life", maxPortsPerPod)
	errNotExposable = errors.New("the pod may not be exposed")
)

// listeners holds the gateway's ports that lead to pods. A port has one target for as long as it is
// held, and it is held while it has a listener or a slice may name it.
type listeners struct {
	nodes Nodes
	pool  Ports
	// lookUp returns a pod that has not ended, or nil, and whether it may be exposed.
	lookUp func(types.UID) (p *pod, exposable bool)

	// taking keeps two Services from taking a port each for one target. It is held without mu, as Take may wait.
	taking sync.Mutex

	mu sync.Mutex
	// holders counts each port's listener and slices.
	holders map[int32]int
	pods    map[types.UID]*exposedPod
	closed  bool
}

type exposedPod struct {
	namespace, node string
	byTargetPort    map[int32]listener
	// drain runs once the pod has ended.
	drain *time.Timer
}

type listener struct {
	port   int32
	closer io.Closer
}

// heldPorts are those that one slice may name.
type heldPorts = sets.Set[int32]

// open returns the port that leads to a target, and adds it to held.
func (l *listeners) open(ctx context.Context, to target, held heldPorts) (int32, error) {
	if port, err := l.find(to, held); port != 0 || err != nil {
		return port, err
	}
	l.taking.Lock()
	defer l.taking.Unlock()
	if port, err := l.find(to, held); port != 0 || err != nil {
		return port, err
	}
	// The plan may be out of date, and a port that is taken in vain goes into quarantine.
	if _, exposable := l.lookUp(to.pod); !exposable {
		return 0, errNotExposable
	}
	port, err := l.pool.Take(ctx)
	if err != nil {
		return 0, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.listen(port, to); err != nil {
		l.pool.Release(port)
		return 0, err
	}
	l.hold(port, held)
	return port, nil
}

// find returns zero if the target has no port yet, and may get one.
func (l *listeners) find(to target, held heldPorts) (int32, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	exposed := l.pods[to.pod]
	if exposed == nil {
		return 0, nil
	}
	if existing, found := exposed.byTargetPort[to.port]; found {
		l.hold(existing.port, held)
		return existing.port, nil
	}
	if len(exposed.byTargetPort) >= maxPortsPerPod {
		return 0, errTooManyPorts
	}
	return 0, nil
}

// adopt claims a port that slices name, and listens on it unless the target is zero or has another.
func (l *listeners) adopt(port int32, to target, slices []heldPorts) error {
	if !l.pool.Claim(port) {
		return errors.New("the port is taken, or out of range")
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, held := range slices {
		l.hold(port, held)
	}
	if exposed := l.pods[to.pod]; to == (target{}) || exposed != nil && exposed.byTargetPort[to.port].port != 0 {
		return nil
	}
	return l.listen(port, to)
}

// listen looks at the pod again under the lock, so that no listener opens behind a review.
func (l *listeners) listen(port int32, to target) error {
	p, exposable := l.lookUp(to.pod)
	if !exposable || l.closed {
		return errNotExposable
	}
	closer, err := l.nodes.Listen(port, p.node, gateway.Request{Target: gateway.PodPort, Pod: to.pod, Port: to.port})
	if err != nil {
		return err
	}
	if l.pods[to.pod] == nil {
		l.pods[to.pod] = &exposedPod{namespace: p.namespace, node: p.node, byTargetPort: map[int32]listener{}}
	}
	l.pods[to.pod].byTargetPort[to.port] = listener{port, closer}
	l.holders[port]++
	return nil
}

func (l *listeners) hold(port int32, held heldPorts) {
	if !held.Has(port) {
		held.Insert(port)
		l.holders[port]++
	}
}

func (l *listeners) letGo(port int32) {
	if l.holders[port]--; l.holders[port] == 0 {
		delete(l.holders, port)
		l.pool.Release(port)
	}
}

// keepOnly says that a slice is known to name no other ports than these.
func (l *listeners) keepOnly(held, named heldPorts) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for port := range held {
		if !named.Has(port) {
			held.Delete(port)
			l.letGo(port)
		}
	}
}

// reviewPod closes the listeners of a pod that may no longer have them.
func (l *listeners) reviewPod(uid types.UID) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if exposed := l.pods[uid]; exposed != nil {
		l.review(uid, exposed)
	}
}

// reviewWhere is reviewPod for many.
func (l *listeners) reviewWhere(concerned func(*exposedPod) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for uid, exposed := range l.pods {
		if concerned(exposed) {
			l.review(uid, exposed)
		}
	}
}

func (l *listeners) review(uid types.UID, exposed *exposedPod) {
	switch p, exposable := l.lookUp(uid); {
	case exposable:
	case p != nil:
		l.closePod(uid)
	case exposed.drain == nil:
		exposed.drain = time.AfterFunc(drainTimeout, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.closePod(uid)
		})
	}
}

func (l *listeners) closePod(uid types.UID) {
	if exposed := l.pods[uid]; exposed != nil {
		delete(l.pods, uid)
		for _, one := range exposed.byTargetPort {
			_ = one.closer.Close()
			l.letGo(one.port)
		}
	}
}

// close releases no port: the next gateway finds them in the slices.
func (l *listeners) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	for _, exposed := range l.pods {
		for _, one := range exposed.byTargetPort {
			_ = one.closer.Close()
		}
	}
	clear(l.pods)
}
