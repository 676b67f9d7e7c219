# Real engines for the runner tests and the Flink demo. They need Java 17, Maven and Go.
FLINK_JARS := build/flink/.fetched
FLINK_JOB_SERVER := build/flink/job-server.jar
PRISM := build/prism/prism
ISOLATED := tests/support/runners/isolated.sh

.PHONY: engines test-runners demo-flink

$(FLINK_JARS): tests/support/runners/flink/pom.xml
	rm -rf $(@D)
	mvn --batch-mode --quiet --file $< -Dmaven.artifact.threads=16 -Daether.dependencyCollector.impl=bf \
		org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies \
		-DincludeScope=runtime -DoutputDirectory=$(CURDIR)/$(@D)/lib
	touch $@

# In place of Beam's fat jar. Its manifest lists the jars beside it, and it holds Beam's own again, since that is where
# Flink looks for them when the jar is uploaded as a job.
$(FLINK_JOB_SERVER): $(FLINK_JARS)
	cd $(@D) && { echo 'Class-Path: '; printf '  %s\n' lib/*.jar; } > manifest.txt
	cd $(@D) && jar --create --no-compress --file $(@F) --manifest manifest.txt \
		--main-class org.apache.beam.runners.flink.FlinkJobServerDriver lib/beam-*.jar

$(PRISM):
	GOBIN=$(CURDIR)/$(@D) nice go install github.com/apache/beam/sdks/v2/go/cmd/prism@v2.78.0

# Maven mostly waits for downloads, so it runs beside Go.
engines:
	$(MAKE) --jobs 2 $(FLINK_JOB_SERVER) $(PRISM)

# Two at a time on any machine, since each Flink cluster is several JVMs.
test-runners: $(READY) engines
	$(ISOLATED) $(BIN)/pytest -q -n 2 --dist loadfile -m runners $(ARGS)

demo-flink: $(READY) $(FLINK_JOB_SERVER)
	PYTHONPATH=tests $(ISOLATED) $(BIN)/python -m support.runners.flink.demo
