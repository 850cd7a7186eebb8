package plugin

import (
	"bytes"
	"context"
	"net/http"
	"slices"
)

// recogniseTries bounds the wait for a plugin that answers the ping, but hangs up on a route that it lacks.
const recogniseTries = 3

// recognise settles the dialect, unless it was set. Until it succeeds, the plugin counts as unreachable.
func (p *plugin) recognise(ctx context.Context) error {
	p.mu.Lock()
	settled := p.settled
	p.mu.Unlock()
	if settled {
		return nil
	}
	dialect, err := p.client.dialect(ctx)

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.settled {
		return nil
	}
	if p.unanswered++; err != nil && p.unanswered < recogniseTries {
		return err
	}
	p.dialect, p.settled = dialect, true
	if dialect == Portable {
		p.host.Log.Info("The plugin is not recognised, so pods are sent in a cautious form: " + setDialect)
	} else {
		p.host.Log.Info("Recognised the plugin", "dialect", dialect)
	}
	return nil
}

// dialect reads the routes, beside the protocol's, on which interLink's plugins describe themselves.
func (c *client) dialect(ctx context.Context) (Dialect, error) {
	for _, known := range []struct {
		dialect Dialect
		path    string
		marks   []string
	}{
		{Slurm, "/system-info", []string{`"slurm_connected"`}},
		// The title is a setting, and the summary is not.
		{Kubernetes, "/openapi.json", []string{`"interlink-kubernetes-plugin"`, `"Get status (POST compatibility)"`}},
	} {
		reply, err := c.call(ctx, http.MethodGet, known.path, struct{}{}, maxReply)
		if err != nil && isPassing(err) {
			return Portable, err
		}
		if slices.ContainsFunc(known.marks, func(mark string) bool { return bytes.Contains(reply, []byte(mark)) }) {
			return known.dialect, nil
		}
	}
	return Portable, nil
}

// isPassing is true of silence, and of what a proxy answers in a plugin's stead.
func isPassing(err error) bool {
	return slices.Contains([]int{0, http.StatusTooManyRequests, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout}, statusCode(err))
}
