package cluster

import (
	"context"
	"errors"
	"io"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/cluster/exports"
)

var _ provider.ServiceDialer = (*cluster)(nil)

func (c *cluster) newExports() *exports.Controller {
	return exports.New(exports.Options{
		Exports: c.host.Exports, Client: c.client, Owner: c.owner, Log: c.host.Log, Observer: c.host.Observer,
		Image: c.settings.RelayImage, Domain: c.settings.clusterDomain, NodeSelector: c.settings.NodeSelector, Tolerations: remoteTolerations,
		Connection: c.connectionContext, HasNamespace: c.hasNamespace, EnsureNamespace: c.ensureNamespace,
		Wake: func(uid types.UID) { c.queue.Add(queueKey{pod: uid}) },
	})
}

func (c *cluster) hasNamespace(home string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.conn != nil && c.conn.namespaces[c.owner.Namespace(home)] != nil
}

// advanceLocked records an event of the pod, and tells the relay's controller what has become of it.
func (c *cluster) advanceLocked(p *trackedPod, event podEvent) {
	p.advance(event)
	c.reportToExportsLocked(p)
}

func (c *cluster) reportToExportsLocked(p *trackedPod) {
	if p.ended() {
		c.exports.ForgetPod(p.home.UID)
		return
	}
	// A pod that was deleted during an outage is missing from the next watch, and has not ended yet.
	current := p.remote != nil && (c.conn == nil || c.conn.hasPod(p.remoteName(c.owner)))
	c.exports.SetPod(p.home, p.remote, current)
}

// DialPod implements provider.ServiceDialer.
func (c *cluster) DialPod(ctx context.Context, uid types.UID, port int32) (io.ReadWriteCloser, error) {
	conn, err := c.exports.DialPod(ctx, uid, port)
	if errors.Is(err, exports.ErrNoLink) {
		return c.Dial(ctx, uid, port)
	}
	return conn, err
}
