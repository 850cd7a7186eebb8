package statedir

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/vkubelet/vkubelet/provider"
)

// Tenant says whose pods a directory holds. An agent for another node would
// find none of them in the cluster and remove them; another provider would lose them.
type Tenant struct {
	Node     string `json:"node,omitempty"`
	Provider string `json:"provider,omitempty"`
}

// TenantError says that the directory is bound to another tenant.
type TenantError struct{ bound, wanted Tenant }

func (e *TenantError) Error() string {
	return fmt.Sprintf("it holds the pods of node %q with provider %q, and this agent is node %q with provider %q; %v",
		e.bound.Node, e.bound.Provider, e.wanted.Node, e.wanted.Provider, e.Unwrap())
}

// Unwrap returns the fix.
func (e *TenantError) Unwrap() error {
	return provider.Fix(fmt.Sprintf("set VKUBELET_NODE_NAME=%s and VKUBELET_PROVIDER=%s, or end those pods and start afresh with `vkubelet reset`",
		e.bound.Node, e.bound.Provider))
}

// identity is the content of agent.json.
type identity struct {
	ID string `json:"id"`
	Tenant
}

// AgentID tells the agents of this directory from all others.
func (d *Dir) AgentID() string { return d.identity.ID }

// Bind reserves the directory for the tenant given to Open. Call it before the
// provider writes there, and no sooner, so that a mistyped name can be corrected.
func (d *Dir) Bind() error {
	if d.identity.Tenant == d.tenant {
		return nil
	}
	d.identity.Tenant = d.tenant
	return d.writeIdentity()
}

func (d *Dir) readIdentity() error {
	data, err := os.ReadFile(filepath.Join(d.path, identityFile))
	if errors.Is(err, fs.ErrNotExist) {
		name, err := firstContent(d.path)
		if name != "" {
			return damaged(identityFile, "is missing")
		}
		return err
	}
	if err != nil {
		return err
	}
	if json.Unmarshal(data, &d.identity) != nil || d.identity.ID == "" {
		return damaged(identityFile, "cannot be understood")
	}
	if was := d.identity.Tenant; was != (Tenant{}) && d.tenant != (Tenant{}) && was != d.tenant {
		return &TenantError{was, d.tenant}
	}
	return nil
}

func (d *Dir) ensureID() error {
	if d.identity.ID != "" {
		return nil
	}
	d.identity.ID = rand.Text()
	return d.writeIdentity()
}

func (d *Dir) writeIdentity() error {
	data, err := json.Marshal(d.identity)
	if err != nil {
		return err
	}
	return d.write(identityFile, append(data, '\n'))
}
