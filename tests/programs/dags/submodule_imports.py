"""Submodules are imported by dotted name, in separate statements and under other names."""

import concurrent.futures
import email.utils
import os.path as paths
import xml.dom.minidom
import xml.etree.ElementTree

from airflow.sdk import DAG, task


@task.kinetic
def train():
    text = "<label>cat</label>"
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        label = pool.submit(xml.etree.ElementTree.fromstring, text).result().text
    tag = xml.dom.minidom.parseString(text).firstChild.tagName
    return [label, tag, paths.normpath("a/../b"), email.utils.parseaddr("A <a@example.com>")]


with DAG("submodule_imports"):
    train()
