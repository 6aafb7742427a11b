"""A library with JUnit tests, built by a Maven that SDKMAN! has installed.

Debian's packages of the plugins and libraries stand in for a company's mirror of Central.
"""

import shutil
from pathlib import Path

from compat.credentials import SECRET
from compat.home import SYSTEM_PATH
from compat.lab import Lab
from compat.registries import MAVEN
from compat.scenario import Scenario, Step

REPOSITORY = Path("/usr/share/maven-repo")
PLUGINS = REPOSITORY / "org/apache/maven/plugins"
PLUGIN_PACKAGES = {
    "maven-compiler-plugin": "libmaven-compiler-plugin-java",
    "maven-install-plugin": "libmaven-install-plugin-java",
    "maven-jar-plugin": "libmaven-jar-plugin-java",
    "maven-resources-plugin": "libmaven-resources-plugin-java",
    "maven-surefire-plugin": "libsurefire-java",
}
SETTINGS = f"""
    <settings>
      <servers>
        <server><id>company</id><username>dev</username><password>{SECRET}</password></server>
      </servers>
      <mirrors>
        <mirror><id>company</id><mirrorOf>*</mirrorOf><url>http://{MAVEN}/maven2</url></mirror>
      </mirrors>
    </settings>
"""
SOURCES = {
    ".mvn/jvm.config": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC\n",
    "src/main/java/Sums.java": """
        public class Sums {
            public static int add(int a, int b) { return a + b; }
        }
    """,
    "src/test/java/SumsTest.java": """
        public class SumsTest {
            @org.junit.Test public void adds() throws Exception {
                java.nio.file.Files.delete(java.nio.file.Files.createTempFile("sums", null));
                java.net.InetAddress.getLocalHost();
                org.junit.Assert.assertEquals(3, Sums.add(1, 2));
            }
        }
    """,
    "app/src/main/java/App.java": "class App { int three = Sums.add(1, 2); }\n",
    "cli/src/main/java/Cli.java": "class Cli { org.kohsuke.args4j.CmdLineParser parser; }\n",
}
# Maven logs to stdout, with timings.
MVN = """
    mvn() {
        log=$(command mvn --batch-mode "$@") || { echo "$log"; return 1; }
        grep -oE 'Tests run: [0-9]+, Failures: 0|BUILD SUCCESS' <<< $log
    }
"""


def pom(name: str, dependency: str) -> str:
    group, artifact, version = dependency.split(":")
    plugins = "".join(
        f"<plugin><artifactId>{plugin}</artifactId>"
        f"<version>{max((PLUGINS / plugin).glob('[0-9]*[0-9]')).name}</version></plugin>"
        for plugin in PLUGIN_PACKAGES
    )
    return f"""
        <project>
          <modelVersion>4.0.0</modelVersion>
          <groupId>example</groupId><artifactId>{name}</artifactId><version>1</version>
          <properties>
            <maven.compiler.source>11</maven.compiler.source>
            <maven.compiler.target>11</maven.compiler.target>
          </properties>
          <dependencies><dependency>
            <groupId>{group}</groupId><artifactId>{artifact}</artifactId><version>{version}</version>
          </dependency></dependencies>
          <build><plugins>{plugins}</plugins></build>
        </project>
    """


def prepare(lab: Lab, project: Path) -> None:
    home = lab.home
    lab.registries.add_maven_repository(REPOSITORY)
    system = Path(shutil.which("mvn", path=SYSTEM_PATH) or "mvn").resolve().parents[1]
    current = home.install(system, ".sdkman/candidates/maven/3", follow_links=True)
    current = current.with_name("current")
    home.sh(f"ln -s 3 {current}")
    home.prepend_path(current / "bin")
    home.env |= {"SDKMAN_DIR": str(home.path / ".sdkman"), "MAVEN_HOME": str(current)}
    home.write(".m2/settings.xml", SETTINGS)
    poms = {
        "pom.xml": pom("sums", "junit:junit:4.x"),
        "app/pom.xml": pom("app", "example:sums:1"),
        "cli/pom.xml": pom("cli", "args4j:args4j:debian"),
    }
    home.write_all(project, SOURCES | poms)
    home.sh("mvn --batch-mode install && rm -r target ~/.m2/repository/example", project)


STEPS = (
    Step("find the tools", "mvn --batch-mode --version", r"Maven home: \S+\.sdkman"),
    Step("`mvn --offline install`", f"{MVN} mvn --offline install", "Tests run: 1.*SUCCESS"),
    Step("build on that later", f"{MVN} mvn --file app compile", "SUCCESS"),
    Step("fetch a new dependency", f"{MVN} mvn --file cli compile", "SUCCESS", [MAVEN]),
    Step("use it offline later", f"{MVN} mvn --offline --file cli package", "SUCCESS"),
)
NEEDS = {
    "mvn": "maven",
    "javac": "default-jdk-headless",
    f"{REPOSITORY}/junit/junit/4.x": "junit4",
    f"{REPOSITORY}/args4j": "libargs4j-java",
    **{str(PLUGINS / plugin): package for plugin, package in PLUGIN_PACKAGES.items()},
}
SCENARIO = Scenario("maven", prepare, STEPS, NEEDS)
