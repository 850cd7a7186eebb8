package harness

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/expect"
)

// The audit log shows what an agent asked for, whether or not it was allowed.
const auditPolicy = `
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
- level: Metadata
  userGroups: ["system:nodes"]
  resources: [{group: "", resources: [secrets, configmaps]}]
- level: Request
  userGroups: ["system:nodes"]
  verbs: [delete]
`

type AuditEntry struct {
	Verb          string
	User          struct{ Username string }
	ObjectRef     struct{ Resource, Namespace, Name string }
	RequestObject struct{ Preconditions struct{ UID string } }
}

func auditLog() string { return filepath.Join(Suite.dir, "audit.log") }

func auditFlags() ([]string, error) {
	policy := filepath.Join(Suite.dir, "audit.yaml")
	return []string{"--audit-policy-file=" + policy, "--audit-log-path=" + auditLog()},
		os.WriteFile(policy, []byte(auditPolicy), 0o600)
}

// Requests returns the audited requests of the node's agent for one resource.
func (n *Node) Requests(resource string) []AuditEntry {
	n.T.Helper()
	log, err := os.ReadFile(auditLog())
	expect.NoError(n.T, err)
	var entries []AuditEntry
	for line := range bytes.Lines(log) {
		if !bytes.HasSuffix(line, []byte("\n")) {
			break // Still being written.
		}
		var entry AuditEntry
		expect.NoError(n.T, json.Unmarshal(line, &entry))
		if entry.User.Username == controlplane.Node(n.Name).Name && entry.ObjectRef.Resource == resource {
			entries = append(entries, entry)
		}
	}
	return entries
}
