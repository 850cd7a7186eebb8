package podspec

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	v1 "k8s.io/api/core/v1"
)

var update = flag.Bool("update", false, "write the table of fields to docs/providers.md")

func (r *row) cells() []cell { return []cell{r.container, r.process, r.cluster, r.plugin, r.slurm} }

// eachField visits the named fields below f.
func eachField(f *specField, visit func(*specField)) {
	for _, inner := range f.inside {
		if inner.name != "" {
			visit(inner)
		}
		eachField(inner, visit)
	}
}

func TestEveryFieldOfTheAPIHasARow(t *testing.T) {
	eachField(podSchema(), func(f *specField) {
		if f.row == nil {
			t.Errorf("spec.%s has no row in table.go, so every provider refuses it: say what each does with it", f.path)
		}
	})
}

func TestEveryNameInTheTableIsOneField(t *testing.T) {
	sections := table()
	found := map[*row]map[string]bool{}
	eachField(buildSchema(reflect.TypeFor[v1.PodSpec](), sections), func(f *specField) {
		if found[f.row] == nil {
			found[f.row] = map[string]bool{}
		}
		found[f.row]["."+f.path] = true
	})
	for _, s := range sections {
		for i := range s.rows {
		names:
			for name := range parseRules(s.rows[i : i+1]) {
				for path := range found[&s.rows[i]] {
					if strings.HasSuffix(path, "."+name) {
						continue names
					}
				}
				t.Errorf("%s: %s is no field of the API, or a later row has it too", s.title, name)
			}
		}
	}
}

func TestNoRowHidesANewFieldFromANode(t *testing.T) {
	eachField(podSchema(), func(f *specField) {
		// The scheduler has acted on the whole field, whatever a provider adds.
		if !f.whole || f.row.layer == byAgent && f.row.container.outcome == notForNodes {
			return
		}
		if slices.ContainsFunc(f.row.cells(), func(c cell) bool { return c.outcome != refused }) {
			t.Errorf("spec.%s{*} would let a new field inside it pass: list those that it has", f.path)
		}
	})
}

func TestEveryRefusalHasAReasonAndEveryConditionANote(t *testing.T) {
	for _, s := range table() {
		for _, r := range s.rows {
			if slices.ContainsFunc(r.cells(), func(c cell) bool {
				return c.note == "" && !slices.Contains([]outcome{honoured, passedOn, grouping}, c.outcome)
			}) {
				t.Errorf("%s: a cell of %s lacks its note", s.title, r.fields)
			}
		}
	}
}

func TestAFieldWithNoRowIsRefusedByItsPath(t *testing.T) {
	sections := table()
	for i := range sections {
		sections[i].rows = slices.DeleteFunc(sections[i].rows, func(r row) bool { return r.fields == "privileged" })
	}
	schema := buildSchema(reflect.TypeFor[v1.PodSpec](), sections)
	// Nothing says that false is this field's default.
	pod := podOf(t, "initContainers: [{name: a}, {securityContext: {privileged: false}}]")
	for _, support := range []Support{ContainerProvider(), PluginProvider(), Supports("initContainers", "containers.securityContext")} {
		w := specWalk{support: support}
		w.visitInside(schema, reflect.ValueOf(pod.Spec))
		equal(t, "spec.initContainers[1].securityContext.privileged: this release of vkubelet does not know the field", fmt.Sprint(w.refusals.Err()))
	}
}

func TestTheDocsHaveTheTable(t *testing.T) {
	const path, begin, end = "../../docs/providers.md", "<!-- Made from provider/podspec/table.go: go test ./provider/podspec -update -->\n", "<!-- End of the table. -->\n"
	page, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	before, rest, _ := strings.Cut(string(page), begin)
	_, after, marked := strings.Cut(rest, end)
	switch want := before + begin + markdown(table()) + end + after; {
	case !marked:
		t.Fatalf("%s lacks the lines %q and %q", path, begin, end)
	case *update:
		if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	case want != string(page):
		t.Errorf("%s is stale: run go test ./provider/podspec -update", path)
	}
}

func markdown(sections []section) string {
	var out strings.Builder
	for _, s := range sections {
		fmt.Fprintf(&out, "\n### %s\n\n| field | `container` | `process` | `cluster` | `plugin` | `slurm` | needs |\n|---|---|---|---|---|---|---|\n", s.title)
		for _, r := range s.rows {
			if r.container.outcome == grouping {
				continue
			}
			columns := []string{fieldsInMarkdown(r.fields)}
			for _, c := range r.cells() {
				switch c.outcome {
				case refused:
					columns = append(columns, "refused")
				case passedOn:
					columns = append(columns, "passed on")
				default:
					columns = append(columns, cmp.Or(c.note, "yes"))
				}
			}
			columns = append(columns, map[layer]string{byAgent: "agent", bySupervisor: "supervisor", byRuntime: "runtime", byOwnName: "runtime", byNothing: "always refused"}[r.layer])
			fmt.Fprintf(&out, "| %s |\n", strings.Join(columns, " | "))
		}
	}
	return out.String() + "\n"
}

// fieldsInMarkdown leaves out the fields inside others.
func fieldsInMarkdown(fields string) string {
	for innermost := regexp.MustCompile(`\{[^{}]*\}`); innermost.MatchString(fields); {
		fields = innermost.ReplaceAllString(fields, "")
	}
	fields = strings.ReplaceAll(fields, "!=true", ":\x00false")
	return strings.NewReplacer(" ", "`, `", "!=", "` other than `", "\x00", " ").Replace("`" + fields + "`")
}
